"""What `speed.py` runs on the ranks: autotest and another loop take turns in one process group."""

import itertools
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import loops
import pytest
import torch as plain_torch
import torch.distributed as dist
from runs import tell
from torch._subclasses import fake_tensor
from torch.distributed.device_mesh import DeviceMesh

from autotest import autotest, globaltest, random, random_tensor, sbp, torch
from autotest._adapters import load_target
from autotest._adapters.dtensor.placements import to_torch
from autotest._program.steps import Place
from autotest._proxy.case import required_case
from autotest._proxy.patches import patched
from autotest._proxy.tensors.running import outside_any_case
from autotest._ranks.guard import guard_collectives

ROUNDS = int(os.environ.get("ROUNDS", 25))
SHAPES: dict[str, list[tuple[int, ...]]] = {"ceil": [(8, 8)], "bmm": [(4, 6, 8), (4, 8, 4)]}
# While a test runs, autotest wraps `Function.apply` for dual tensors. The other loops need not pay for that.
_STOCK: list[Any] = [(plain_torch.autograd.Function, "apply", vars(plain_torch.autograd.Function)["apply"])]


class Race:
    def __init__(self, worker: Any, name: str) -> None:
        self.worker, self.name = worker, name
        self.mesh = DeviceMesh("cpu", list(range(dist.get_world_size())))
        self.thread = ThreadPoolExecutor(1)
        self.programs: list[list[Any]] = []
        self.ours: list[float] = []
        self.theirs: list[float] = []

    def note_case(self) -> None:
        self.programs.append(required_case("the benchmark").recorder.trace.program)

    def cases(self) -> list[loops.Case]:
        """The shapes and layouts that autotest has drawn since the last call."""
        programs, self.programs = self.programs, []
        return [
            [
                loops.Operand(tuple(step.value.shape), to_torch(step.layout.sbp[0]))
                for step in program
                if isinstance(step, Place)
            ]
            for program in programs
        ]

    @contextmanager
    def timing(self, times: list[float], cases: int) -> Iterator[None]:
        dist.barrier()
        start = time.perf_counter()
        yield
        times.append((time.perf_counter() - start) / cases)

    def rival(self, loop: Callable[..., Any], op: str, cases: Any, count: int) -> Any:
        """As in a script: on torch as it comes, and in a thread of its own, whose stack is short."""
        self.worker._guard._destroy()
        with outside_any_case(), patched(_STOCK), self.timing(self.theirs, count):
            result = self.thread.submit(loop, getattr(plain_torch, op), cases, self.mesh).result()
        self.worker._guard = guard_collectives(self.worker.link)
        return result

    def report(self) -> None:
        """The first round fills the caches."""
        tell(self.name, self.ours[1:], self.theirs[1:])


def forget_shapes() -> None:
    """Or whoever runs a shape second would find the fake tensors of the first."""
    load_target("dtensor").reset()
    fake_tensor.FakeTensorMode.cache_clear()


@pytest.fixture
def race(request: pytest.FixtureRequest) -> Iterator[Race]:
    plugin: Any = request.config.pluginmanager.get_plugin("autotest-worker")
    yield (race := Race(plugin.worker, request.node.name.removeprefix("test_")))
    race.report()


@pytest.mark.parametrize("gradient", ["split", "drawn"])
@pytest.mark.parametrize("op", SHAPES)
@globaltest
def test_cached(race: Race, op: str, gradient: str, n: int = 100) -> None:
    @autotest(n=n)
    def cases() -> Any:
        race.note_case()
        result = getattr(torch, op)(
            *(random_tensor(shape=each).to_global(sbp=sbp.split(0)) for each in SHAPES[op])
        )
        if gradient == "drawn":
            return result
        result.backward(random_tensor(shape=result.shape, requires_grad=False).to_global(sbp=sbp.split(0)))

    for _ in range(ROUNDS + 1):
        with race.timing(race.ours, n):
            cases()
        race.rival(loops.hand_written, op, race.cases(), n)


@pytest.mark.parametrize("op", SHAPES)
@globaltest
def test_new(race: Race, op: str, n: int = 50) -> None:
    @autotest(n=n)
    def cases() -> Any:
        race.note_case()
        b, m, k, n = (random(1, 9) for _ in range(4))
        shapes = {"ceil": [(b, m, k)], "bmm": [(b, m, k), (b, k, n)]}[op]
        return getattr(torch, op)(*(random_tensor(shape=each).to_global() for each in shapes))

    for _ in range(ROUNDS + 1):
        forget_shapes()
        with race.timing(race.ours, n):
            cases()
        race.thread.submit(forget_shapes).result()  # some caches are a thread's own
        race.rival(loops.floor, op, race.cases(), n)


@pytest.mark.parametrize("op", SHAPES)
@globaltest
def test_converter(race: Race, op: str, n: int = 96) -> None:
    choices = [[sbp.broadcast, *map(sbp.split, range(len(shape)))] for shape in SHAPES[op]]
    layouts = list(itertools.product(*choices))
    turns = itertools.cycle(layouts)

    @autotest(n=n, auto_backward=False)
    def cases() -> Any:
        return getattr(torch, op)(
            *(
                random_tensor(shape=shape, requires_grad=False).to_global(sbp=each)
                for shape, each in zip(SHAPES[op], next(turns), strict=True)
            )
        )

    for _ in range(ROUNDS + 1):
        with race.timing(race.ours, n):
            cases()
        assert race.rival(loops.converter, op, [SHAPES[op]] * (n // len(layouts)), n) == n
