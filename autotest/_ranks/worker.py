"""The process that runs distributed work. Only workers own process groups."""

import faulthandler
import importlib
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from autotest._core.disk import cannot_write, is_full
from autotest._core.stack import with_room_for_frames
from autotest._core.world import world
from autotest._ranks import devices
from autotest._ranks.activity import start_observing
from autotest._ranks.channel import Channel, ToLeader
from autotest._ranks.files import WorkerFiles
from autotest._ranks.guard import guard_collectives
from autotest._ranks.launchers import OWNER, signature
from autotest._ranks.link import Level, Link
from autotest._ranks.status import WorkerStatus
from autotest._ranks.store import Address

# NCCL's watchdog sets this key past all prefixes, and the process groups that see it abort.
_NCCL_ALARM = "exception_dump"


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
    world.imports = tuple(plan["imports"])
    for module in world.imports:
        importlib.import_module(module)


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
            with_room_for_frames(handle, job)
            spent = self.plan["process_group"] and (not dist.is_initialized() or devices.is_broken())
            self.tell("done", spent=spent)

    def _start_process_group(self) -> None:
        plan, store = self.plan, Address(**self.plan["address"]).connect()
        own = devices.claim(plan["device"], plan["local_rank"] + plan["first_device"], plan["machine"])
        if plan["rank"] == 0:
            store.delete_key(_NCCL_ALARM)
        everyone = self.link.exchange(Level.STEP, "the choice of a backend", vars(own))
        world.devices = devices.connection(plan["device"], [devices.Device(**e) for e in everyone.values()])
        dist.init_process_group(
            devices.backend_string(world.devices),
            store=dist.PrefixStore(f"{plan['team']}/groups", store),
            rank=plan["rank"],
            world_size=plan["size"],
        )
