"""The store that rank 0's supervisor hosts, and how the other supervisors find it."""

import errno
import ipaddress
import json
import os
import re
import secrets
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from autotest._core.world import LOOPBACK
from autotest._ranks.launchers import Launch

STARTUP_SECONDS = 600  # for a rank to import, collect or compile
_LOCAL_SECONDS = 15  # that rank 0 waits for the others on loopback, before it listens for other machines
_ARRIVED, _SETTLED = "ranks on loopback", "the store stays"


@dataclass(frozen=True)
class Address:
    """Where the leader's store listens."""

    host: str
    port: int
    one_machine: bool

    @property
    def is_loopback(self) -> bool:
        with suppress(ValueError):
            return ipaddress.ip_address(self.host).is_loopback
        return self.host == "localhost"

    def connect(self) -> Any:
        store = dist.TCPStore(self.host, self.port, timeout=timedelta(seconds=60))
        store.set_timeout(timedelta(days=20))  # supervisors keep the time; the store just waits
        return store


def _serve(host: str, port: int = 0) -> Any:
    """TCPStore would listen on all interfaces, so it gets a socket that is bound already."""
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, dualstack_ipv6=both)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host or LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def open_store(launch: Launch | None) -> tuple[Any, Address]:
    """The server (on rank 0; it lasts as long as the object) and its address (on all ranks)."""
    if launch is None or launch.size == 1:
        server = _serve(LOOPBACK)
        return server, Address(LOOPBACK, server.port, True)
    return {"torchrun": _under_torchrun, "mpi": _under_mpi, "slurm": _under_slurm}[launch.launcher](launch)


def _host(one_machine: bool, name: str) -> tuple[Any, Address]:
    server = _serve(LOOPBACK if one_machine else "")
    return server, Address(LOOPBACK if one_machine else name, server.port, one_machine)


def _under_torchrun(launch: Launch) -> tuple[Any, Address]:
    """Each rank goes by its own MASTER_ADDR, as some Kubernetes operators give rank 0 alone "localhost"."""
    name, port = os.environ.get("MASTER_ADDR", "").strip("[]"), int(os.environ["MASTER_PORT"])
    one_machine = not name or os.environ.get("LOCAL_WORLD_SIZE") == str(launch.size)
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return _at_known_port(launch, one_machine, name, port)
    agent = dist.TCPStore(name or LOOPBACK, port, timeout=timedelta(seconds=STARTUP_SECONDS))
    if launch.rank:
        address = _ask(agent, launch.rank)
        address = address if address.one_machine else replace(address, host=name)
        address.connect().add(f"arrived {launch.rank}", 1)
        return None, address
    server, address = _host(one_machine, name)
    threading.Thread(target=_answer, args=(agent, address, launch.size), daemon=True).start()
    return server, address


def _ask(agent: Any, rank: int) -> Address:
    """torchrun's store outlives a restart, which each machine counts by itself, and a script may start
    pytest several times. So no fixed key can be told from an earlier run's, and each rank makes up its own.
    """
    key = f"autotest/answer {secrets.token_hex(16)}"
    agent.set(f"autotest/question {rank}", key)
    return Address(**json.loads(agent.get(key)))


def _answer(agent: Any, address: Address, size: int) -> None:
    with suppress(RuntimeError):  # a store is gone, and so the run is over
        own, waiting = address.connect(), list(range(1, size))
        while waiting := [rank for rank in waiting if not own.check([f"arrived {rank}"])]:
            for question in (f"autotest/question {rank}" for rank in waiting):
                if agent.check([question]):
                    agent.set(agent.get(question).decode(), json.dumps(vars(address)))
            time.sleep(0.02)


def _at_known_port(launch: Launch, one_machine: bool, name: str, port: int) -> tuple[Any, Address]:
    address = Address(LOOPBACK if one_machine else name, port, one_machine)
    if launch.rank:
        _wait_for_store(address)
        return None, address
    server = _serve_for_localhost(port, launch.size) if address.host == "localhost" else _serve_at(address)
    server.set(_SETTLED, "")
    return server, address


def _serve_at(address: Address) -> Any:
    """On that address alone, if it is a number that this machine has.

    A name may mean another address elsewhere, and a foreign number may be forwarded to this machine.
    """
    try:
        ipaddress.ip_address(address.host)
        return _serve(address.host, address.port)
    except ValueError:
        return _serve("", address.port)
    except OSError as error:
        if error.errno != errno.EADDRNOTAVAIL:
            raise
        return _serve("", address.port)


def _serve_for_localhost(port: int, size: int) -> Any:
    """Some Kubernetes operators give that name to rank 0 alone. So loopback is enough only if all come."""
    server, deadline = _serve(LOOPBACK, port), time.monotonic() + _LOCAL_SECONDS
    while time.monotonic() < deadline:
        if server.add(_ARRIVED, 0) == size - 1:
            return server
        time.sleep(0.02)
    del server  # which closes it
    return _serve("", port)


def _wait_for_store(address: Address) -> None:
    """Rank 0 may not be there yet, and may replace its store once."""

    def arrive() -> None:
        store = dist.TCPStore(address.host, address.port, timeout=timedelta(seconds=STARTUP_SECONDS))
        store.add(_ARRIVED, 1)
        store.wait([_SETTLED])

    try:
        arrive()
    except dist.DistNetworkError:
        if not address.is_loopback:
            raise
        arrive()


def _under_mpi(launch: Launch) -> tuple[Any, Address]:
    try:
        from mpi4py import MPI
    except ModuleNotFoundError:
        raise RuntimeError("under mpiexec the ranks meet through mpi4py; run `pip install mpi4py`") from None

    world = MPI.COMM_WORLD
    if world.size != launch.size:
        raise RuntimeError(
            f"mpiexec started {launch.size} ranks, but mpi4py sees {world.size}: it has loaded another MPI "
            f"library ({MPI.get_vendor()[0]}) than the one that this mpiexec belongs to"
        )
    one_machine = world.Split_type(MPI.COMM_TYPE_SHARED).size == world.size
    server, message = None, bytearray(1024)
    if launch.rank == 0:
        server, address = _host(one_machine, os.environ.get("MASTER_ADDR") or socket.gethostname())
        message[:] = json.dumps(vars(address)).encode().ljust(len(message))
    world.Bcast(message)
    MPI.Finalize()  # MPICH spins while it waits, and listens on all interfaces
    return server, Address(**json.loads(message))


def first_host(nodes: str) -> str:
    """Of a list in Slurm's notation: "rack2-n07" for "rack[2-3]-n[07,10-12],login".

    `scontrol` would tell, but containers often lack it.
    """
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _under_slurm(launch: Launch) -> tuple[Any, Address]:
    environ = os.environ
    one_machine = environ.get("SLURM_STEP_NUM_NODES", environ.get("SLURM_NNODES", "1")) == "1"
    name = environ.get("MASTER_ADDR", "")
    if not name and not one_machine:
        name = first_host(environ["SLURM_STEP_NODELIST"])
    # Below the ephemeral ports, and different for the jobs and steps that may share a node.
    own = 20000 + (int(environ.get("SLURM_JOB_ID", 0)) * 37 + int(environ.get("SLURM_STEP_ID", 0))) % 12000
    return _at_known_port(launch, one_machine, name, int(environ.get("MASTER_PORT", own)))
