"""Run the script of every silent finding in a report. Exits 1 unless each fails on an assertion.

python benchmarks/silent_scripts.py autotest-report/report.json
"""

import json
import multiprocessing
import os
import runpy
import socket
import sys
from queue import Empty
from typing import Any

import torch._dynamo
import torch.distributed.tensor  # once, before the forks

from autotest._findings import SILENT_KINDS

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
        context.Process(target=_rank, args=(path, shared | {"RANK": at}, endings)) for at in range(ranks)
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
    findings = [each for test in report["tests"] for each in test["findings"] if each["kind"] in SILENT_KINDS]
    odd = 0
    for each in findings:
        how = ending(each["repro"], report["world_size"]) if each["repro"] else "it has no script"
        odd += not how.startswith("AssertionError")
        print(each["kind"], each["op"], os.path.basename(each["repro"] or ""), how, flush=True)
    print(f"{len(findings) - odd} of {len(findings)} scripts failed on an assertion")
    return int(odd > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
