"""The checks of `autotest doctor`: a sound program, and faults planted on the last rank."""

import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from packaging.specifiers import SpecifierSet
from torch.distributed.tensor import DTensor

from autotest import sbp
from autotest._api.tensors import random_tensor
from autotest._core.world import world
from autotest._draw.meshes import placements
from autotest._engine.known.entries import Entry
from autotest._engine.runner import TestRun
from autotest._engine.search.loop import run_test
from autotest._engine.settings import Options
from autotest._explore.jobs import CommandWorker, enter
from autotest._proxy.custom import dual

_CASES = 4  # of the sound program
_ERROR = 1.001  # the factor by which a planted value is wrong


def _matrix(layout: Any) -> Any:
    size = 2 * world.size
    return random_tensor(2, size, size, low=1, high=2).to_global(placements()[0], layout)


def sound() -> Any:
    """It takes a reduce-scatter, an all-to-all, an all-reduce and an all-gather."""
    left = _matrix(sbp.partial_sum).to_global(sbp=sbp.split(0)).to_global(sbp=sbp.split(1))
    product = (left @ _matrix(sbp.split(0))).to_global(sbp=sbp.broadcast)
    return product * _matrix(sbp.split(0)).to_global(sbp=sbp.broadcast)


def _doubled(tensor: torch.Tensor) -> torch.Tensor:
    return tensor * 2


def _planted(fault: Callable[[torch.Tensor], Any]) -> Callable[[], Any]:
    """A body in which `fault` replaces the last rank's shard. The other ranks go on into a collective."""

    def doubled(tensor: DTensor) -> DTensor:
        local = _doubled(tensor.to_local())
        local = fault(local) if dist.get_rank() == world.size - 1 else local
        dist.all_reduce(torch.zeros(1, device=local.device))
        return DTensor.from_local(local, tensor.device_mesh, tensor.placements)

    return lambda: dual(_doubled, doubled)(_matrix(sbp.split(0)))


def _wrong_gradient(local: torch.Tensor) -> torch.Tensor:
    local.register_hook(lambda gradient: gradient * _ERROR)
    return local


def _raise(_: torch.Tensor) -> None:
    raise RuntimeError("planted by autotest doctor")


@dataclass(frozen=True)
class Check:
    """One check, which passes if its body gives a finding of this `kind` on the last rank, or else none."""

    title: str
    body: Callable[[], Any]
    kind: str | None
    advice: str


_COMPARISON = "Do not trust a pass on this setup. Run the same command with --device cpu; if that passes, "
_REPLACING = (
    "Workers must be free to die and start again. Check that the launcher or the container does not end the "
    "job when a child process is killed, and that the devices are not in exclusive-process mode."
)
CHECKS = (
    Check(
        "a sound program passes",
        sound,
        None,
        "A collective or a kernel fails here, so tests would fail for no fault of their own. Run the same "
        "command with --device cpu and then on one machine, to see which part it is. Between machines, set "
        "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to the interface that joins them. "
        "NCCL_DEBUG=INFO says more.",
    ),
    Check(
        "a wrong value is caught",
        _planted(lambda local: local * _ERROR),
        "value",
        f"{_COMPARISON}look at how this device copies its results to the CPU.",
    ),
    Check(
        "a wrong gradient is caught",
        _planted(_wrong_gradient),
        "gradient",
        f"{_COMPARISON}look at this device's backward pass.",
    ),
    Check(
        "an error on one rank is caught",
        _planted(_raise),
        "desync",
        "The ranks did not hear of each other's errors. Check that each of them can reach rank 0's port, and "
        "that all run the same versions of autotest and torch.",
    ),
    Check("a crash is caught", _planted(lambda _: os.kill(os.getpid(), signal.SIGKILL)), "crash", _REPLACING),
    Check("a hang is caught", _planted(lambda _: time.sleep(10**6)), "hang", _REPLACING),
    Check("the sound program passes again afterwards", sound, None, _REPLACING),
)


def work(plan: dict[str, Any]) -> None:
    enter(plan)
    _DoctorWorker(plan).serve()


class _DoctorWorker(CommandWorker):
    """One worker of `doctor`."""

    def do(self, test: TestRun, job: dict[str, Any]) -> None:
        check = CHECKS[job["check"]]
        if check.kind in ("crash", "hang"):  # a known finding is not shrunk, which would cost more workers
            test.known = [Entry(1, "", check.kind, (frozenset("*"),), "planted", None, SpecifierSet(), "")]
        run_test(test, check.body, check.body, Options(n=1 if check.kind else _CASES), is_global=False)
