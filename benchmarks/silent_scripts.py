"""Run the script of every silent finding in a report. Exits 1 unless each fails on an assertion.

In a report of `autotest models` it runs those of the errors too, which must raise the finding's own.

python benchmarks/silent_scripts.py autotest-report/report.json
"""

import importlib
import json
import multiprocessing
import os
import re
import runpy
import socket
import sys
from queue import Empty
from typing import Any

import torch._dynamo
import torch.distributed.tensor  # once, before the forks

from autotest._core.findings import KINDS, SILENT_KINDS

_PATIENCE = 180


def _rank(path: str, variables: dict[str, Any], endings: Any) -> None:
    os.environ.update({name: str(value) for name, value in variables.items()})
    torch.set_num_threads(1)
    try:
        runpy.run_path(path, run_name="__main__")
        endings.put("")
    except Exception as error:
        endings.put(f"{type(error).__name__}: {' '.join(str(error).split())[:150]}")


def ending(path: str, ranks: int) -> str:
    """The first error of any rank, as under torchrun, which would take ten times as long to start."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {
        "WORLD_SIZE": ranks,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "GLOO_SOCKET_IFNAME": "lo",
    }
    context = multiprocessing.get_context("fork")
    endings = context.Queue()
    workers = [
        context.Process(target=_rank, args=(path, shared | {"RANK": at, "LOCAL_RANK": at}, endings))
        for at in range(ranks)
    ]
    for worker in workers:
        worker.start()
    try:
        return next(filter(None, (endings.get(timeout=_PATIENCE) for _ in workers)), "it passed")
    except Empty:
        return "it did not end"
    finally:
        for worker in workers:
            worker.kill()
            worker.join()


def main(path: str) -> int:
    with open(path, encoding="ascii") as file:
        report = json.load(file)
    kinds: tuple[str, ...] = SILENT_KINDS
    if report.get("command") == "models":
        kinds = KINDS
        for each in ("transformers.modeling_utils", "transformers.models.llama.modeling_llama", "accelerate"):
            importlib.import_module(each)
        sys.modules["transformers"].logging.disable_progress_bar()
    findings = [
        (test["id"], each) for test in report["tests"] for each in test["findings"] if each["kind"] in kinds
    ]
    odd = 0
    for test, each in findings:
        how = (
            ending(each["repro"], each.get("repro_ranks") or report["world_size"])
            if each["repro"]
            else "it has no script"
        )
        raised = re.search(r"raised (\w+)", each["message"])
        due = raised[1] if raised and each["kind"] not in SILENT_KINDS else "AssertionError"
        odd += not how.startswith(due)
        print("ok " if how.startswith(due) else "ODD", test, each["kind"], each["op"], how, flush=True)
    print(f"{len(findings) - odd} of {len(findings)} scripts failed as their findings say")
    return int(odd > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
