"""What `scaling.py` runs on the ranks."""

import itertools
import time
from typing import Any

import psutil
import pytest
import torch.distributed as dist
from runs import tell

from autotest import autotest, globaltest, random_tensor, torch
from autotest._proxy.case import required_case

ROUNDS = 15
SHAPES: dict[str, list[tuple[int, int]]] = {"ceil": [(10, 10)], "bmm": [(10, 10), (10, 10)]}
each_op = pytest.mark.parametrize("op", SHAPES)


def call(op: str, batch: int = 4) -> Any:
    """In drawn layouts. Each tensor has a hundred elements for each of `batch`."""
    return getattr(torch, op)(*(random_tensor(3, batch, *shape).to_global() for shape in SHAPES[op]))


def seconds(op: str, cases: int, batch: int) -> float:
    start = time.perf_counter()
    autotest(n=cases)(call)(op, batch)
    return time.perf_counter() - start


def compare(name: str, op: str, more: tuple[int, int], fewer: tuple[int, int]) -> None:
    rounds = [(seconds(op, *more), seconds(op, *fewer)) for _ in range(ROUNDS + 1)]
    tell(name, *zip(*rounds[1:], strict=True))  # the first round fills the caches


@each_op
@globaltest
def test_tenfold_cases(op: str) -> None:
    compare(f"{op}, 1,000 and 100 cases", op, (1000, 4), (100, 4))


@pytest.mark.parametrize("batch", [100, 1000])
@each_op
@globaltest
def test_tenfold_elements(op: str, batch: int) -> None:
    compare(f"{op}, {1000 * batch:,} and {100 * batch:,} elements", op, (13, 10 * batch), (13, batch))


FIRST, LAST = 10000, 30000  # by the first, the caches of limited size have filled
_cases = itertools.count(1)
_resident: list[list[int]] = []


@autotest(n=LAST)
def test_memory() -> Any:
    """The shapes stay the same, because DTensor keeps every sharding that it has worked out."""
    if (case := next(_cases)) in (FIRST, LAST):
        worker = psutil.Process()
        _resident.append([each.memory_info().rss for each in (worker, worker.parents()[1])])
    if case == LAST:
        for process, *sizes in zip(("worker", "supervisor"), *_resident, strict=True):
            tell(process, LAST - FIRST, *sizes)
    return call("ceil")


@each_op
@globaltest
def test_exchanges(op: str, n: int = 100) -> None:
    """Without the meeting before each collective, whose number is up to the target."""
    link, counts = required_case("the benchmark").recorder.link, []

    @autotest(n=n + 1)
    def cases() -> Any:
        counts.append(link.exchanges)
        return call(op, dist.get_world_size())

    cases()  # each placement's first use takes one
    cases()
    tell(f"exchanges of {op}", (counts[-1] - counts[-1 - n]) / n)
