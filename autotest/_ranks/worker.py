"""The process that runs distributed work. Only workers own process groups."""

import faulthandler
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from autotest._disk import cannot_write, is_full
from autotest._ranks.activity import start_observing
from autotest._ranks.channel import Channel, ToLeader
from autotest._ranks.files import WorkerFiles
from autotest._ranks.guard import guard_collectives
from autotest._ranks.launchers import OWNER, signature
from autotest._ranks.link import Link
from autotest._ranks.status import WorkerStatus
from autotest._ranks.store import Address
from autotest._world import world


def enter(plan: dict[str, Any]) -> None:
    """Become the rank: the first thing that a worker does, before it imports the user's code."""
    names = {
        "RANK": "rank",
        "WORLD_SIZE": "size",
        "LOCAL_RANK": "local_rank",
        "LOCAL_WORLD_SIZE": "local_size",
    }
    os.environ.update({variable: str(plan[name]) for variable, name in names.items()})
    os.environ[OWNER] = signature()
    if plan["address"]["one_machine"]:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo" if sys.platform == "linux" else "lo0")
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # as torchrun does
    world.size, world.device, world.host = plan["size"], plan["device"], plan["address"]["host"]
    world.mesh = tuple(plan["mesh"]) if plan["mesh"] else None
    if plan["rank"] not in plan["uncaptured"]:
        files = WorkerFiles(Path(plan["folder"]), plan["name"])
        for descriptor, kind in ((1, "stdout"), (2, "stderr")):
            try:
                with files.path(kind).open("ab") as file:
                    os.dup2(file.fileno(), descriptor)
            except OSError as error:
                if not is_full(error):  # on a full disk, the output goes to the terminal instead
                    raise
    if plan["rank"] != plan["keyboard"]:
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream is not None:
            stream.reconfigure(line_buffering=True)


class Worker:
    """One worker's connections: to the leader, to the other workers and to the process group."""

    def __init__(self, plan: dict[str, Any]) -> None:
        self.plan = plan
        self.files = WorkerFiles(Path(plan["folder"]), plan["name"])
        store = Address(**plan["address"]).connect()
        own = dist.PrefixStore(plan["team"], store)  # a prefix that was used before would hang
        self._leader, self._jobs = ToLeader(store, plan["name"]), Channel(store, f"jobs {plan['name']}")
        try:
            self._stack = self.files.path("stack").open("a")
            self.link = Link(own, plan["rank"], plan["size"], WorkerStatus(self.files.path("status")))
            if plan["address"]["one_machine"]:
                self.link.take_to_pipes(self.files.path("from"))
        except OSError as error:
            why = cannot_write(error.filename or plan["folder"], error)
            self._leader.tell("unfit", team=plan["team"], rank=plan["rank"], why=why)
            while True:  # until it is ended; an exit would be reported as a crash
                signal.pause()
        self._guard = guard_collectives(self.link)

    def tell(self, what: str, **details: Any) -> None:
        self._leader.tell(what, team=self.plan["team"], rank=self.link.rank, **details)

    def serve(self, handle: Callable[[dict[str, Any]], None]) -> None:
        """Do one job after another, until the supervisor ends the process."""
        faulthandler.enable(self._stack)
        faulthandler.register(signal.SIGUSR1, self._stack)  # works even while a loop holds the GIL
        start_observing(self.link.status)
        try:
            if self.plan["process_group"]:
                self._start_process_group()
        except Exception as error:
            self.tell("unfit", why=f"{type(error).__name__}: {error}")
        else:
            self.tell("done", spent=False)
        while True:
            job = self._jobs.receive()
            self.link.status.begin_job(*job["budget"])
            handle(job)
            self.tell("done", spent=self.plan["process_group"] and not dist.is_initialized())

    def _start_process_group(self) -> None:
        plan, backend = self.plan, "gloo"
        if plan["device"] == "cuda":
            torch.cuda.set_device(
                device_index(
                    plan["local_rank"] + plan["first_device"],
                    plan["local_size"],
                    torch.cuda.device_count(),
                    plan["one_gpu_each"],
                )
            )
            torch.backends.cudnn.allow_tf32 = False  # it is off for matrix products already
            backend = "cpu:gloo,cuda:nccl"
        elif plan["device"] != "cpu":
            _use_device(plan["device"], plan["local_rank"] + plan["first_device"])
        store = dist.PrefixStore(f"{plan['team']}/groups", Address(**plan["address"]).connect())
        dist.init_process_group(backend, store=store, rank=plan["rank"], world_size=plan["size"])


def _use_device(kind: str, local_rank: int) -> None:
    """No collective runs on such a device, so ranks may share one."""
    module = torch.get_device_module(kind)
    if not module.is_available():
        raise RuntimeError(f"--autotest-device={kind}, but torch finds no such device on this machine")
    if hasattr(module, "set_device"):
        module.set_device(local_rank % module.device_count())


def device_index(local_rank: int, local_size: int, devices: int, one_each: bool) -> int:
    """`one_each`: the launcher shows every rank a GPU of its own, and no other."""
    if devices == 1 and one_each:
        return 0
    if devices < local_size:
        raise RuntimeError(
            f"--autotest-device=cuda needs one GPU for each rank, as NCCL cannot share one, but "
            f"this machine has {devices} for {local_size} ranks. Use fewer ranks, or the CPU."
        )
    return local_rank % devices
