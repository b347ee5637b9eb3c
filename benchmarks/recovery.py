"""200 faults in a row: are the verdicts right, does anything leak, and how long does recovery take?

python benchmarks/recovery.py
"""

import ctypes
import itertools
import os
import re
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import pytest
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from autotest import dual, globaltest, random_tensor, torch

TIMEOUT = 1
FAULTS = {
    "segfault": ("crash", lambda: ctypes.string_at(0)),
    "exit": ("crash", lambda: os._exit(0)),
    "kill": ("crash", lambda: os.kill(os.getpid(), signal.SIGKILL)),
    "abort": ("crash", os.abort),
    "exception": ("desync", lambda: 1 / 0),
    "collective": ("desync", lambda: dist.all_reduce(torch.ones(3))),
    "sleep": ("hang", lambda: time.sleep(1000)),
    "gil": ("hang", lambda: re.match(r"(a+)+$", "a" * 80 + "b")),
}
ROUNDS = [(number, list(FAULTS)[number % len(FAULTS)], number // len(FAULTS) % 2) for number in range(200)]


def log(*fields: object) -> None:
    with Path(os.environ["RECOVERY_LOG"]).open("a") as file:
        print(time.monotonic(), *fields, file=file)


def double(x: Any, fault: str, rank: int) -> Any:
    if isinstance(x, DTensor) and dist.get_rank() == rank:
        log("fault", fault)
        FAULTS[fault][1]()
    elif isinstance(x, DTensor):
        dist.all_reduce(torch.ones(2))
    return x * 2


@pytest.mark.parametrize(("number", "fault", "rank"), ROUNDS)
@globaltest
def test_fault(number: int, fault: str, rank: int) -> None:
    (random_tensor(1, 4) * 2).exp()
    if dist.get_rank() == 0:
        supervisor = psutil.Process().parents()[1]
        family = [supervisor, *supervisor.children(recursive=True)]
        log("working", len(family), sum(each.num_fds() for each in family if each.pid != os.getpid()))
    dual(double)(random_tensor(1, 4), fault, rank)


def main() -> int:
    from runs import run_tests

    with tempfile.NamedTemporaryFile("r") as file:
        os.environ["RECOVERY_LOG"] = file.name
        tests, _ = run_tests(Path(__file__), f"--autotest-timeout={TIMEOUT}")
        events = [line.split() for line in file]
    wrong = 0
    for (_, fault, rank), test in zip(ROUNDS, tests, strict=True):
        due = [(FAULTS[fault][0], "double", [0, 1] if fault == "collective" else [rank])]
        if [(each["kind"], each["op"], each["ranks"]) for each in test["findings"]] != due:
            wrong += 1
            print(test)
    seconds: dict[str, list[float]] = {}
    for before, after in itertools.pairwise(events):
        if before[1] == "fault":
            kind = FAULTS[before[2]][0]
            seconds.setdefault(kind, []).append(
                float(after[0]) - float(before[0]) - TIMEOUT * (kind == "hang")
            )
    print(f"{len(tests)} faults, {wrong} wrong verdicts")
    for kind, each in seconds.items():
        print(f"{kind}: median {statistics.median(each):.2f} s from the fault or timeout to working again")
    working = [event for event in events if event[1] == "working"]
    for name, column in (("processes", 2), ("file descriptors", 3)):
        early, late = (max(int(event[column]) for event in part) for part in (working[:40], working[-40:]))
        print(f"{name}: at most {early} at the start, {late} at the end")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
