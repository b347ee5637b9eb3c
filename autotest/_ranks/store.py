"""The store that rank 0's supervisor hosts, and how the other supervisors find it."""

import json
import os
import socket
import subprocess
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from autotest._ranks.launchers import Launch
from autotest._world import LOOPBACK

STARTUP_SECONDS = 600  # for a rank to import, collect or compile


@dataclass(frozen=True)
class Address:
    """Where the leader's store listens."""

    host: str
    port: int
    one_machine: bool

    def connect(self) -> Any:
        store = dist.TCPStore(self.host, self.port, timeout=timedelta(seconds=60))
        store.set_timeout(timedelta(days=20))  # supervisors keep the time; the store just waits
        return store


def _serve(host: str, port: int = 0) -> Any:
    """TCPStore would listen on all interfaces, so it gets a socket that is bound already."""
    listener = socket.create_server((host, port))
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


def _host(one_machine: bool, name: str, port: int = 0) -> tuple[Any, Address]:
    server = _serve(LOOPBACK if one_machine else "", port)
    return server, Address(LOOPBACK if one_machine else name, server.port, one_machine)


def _under_torchrun(launch: Launch) -> tuple[Any, Address]:
    name, port = os.environ.get("MASTER_ADDR", LOOPBACK), int(os.environ["MASTER_PORT"])
    local = os.environ.get("LOCAL_WORLD_SIZE")
    one_machine = int(local) == launch.size if local else name in (LOOPBACK, "localhost")
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return _at_known_port(launch, one_machine, name, port)
    agent = dist.TCPStore(name, port, timeout=timedelta(seconds=STARTUP_SECONDS))
    # One launch may be restarted, or be of a script that starts pytest several times.
    prefix = f"autotest/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    key = f"{prefix}/run {agent.add(f'{prefix}/runs of {launch.rank}', 1)}"
    if launch.rank:
        return None, Address(**json.loads(agent.get(key)))
    server, address = _host(one_machine, name)
    agent.set(key, json.dumps(vars(address)))
    agent.get(key)  # `set` does not wait, and the connection is about to close
    return server, address


def _at_known_port(launch: Launch, one_machine: bool, name: str, port: int) -> tuple[Any, Address]:
    if launch.rank == 0:
        return _host(one_machine, name, port)
    address = Address(LOOPBACK if one_machine else name, port, one_machine)
    dist.TCPStore(address.host, port, timeout=timedelta(seconds=STARTUP_SECONDS))  # until rank 0 is there
    return None, address


def _under_mpi(launch: Launch) -> tuple[Any, Address]:
    from mpi4py import MPI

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


def _under_slurm(launch: Launch) -> tuple[Any, Address]:
    environ = os.environ
    one_machine = environ.get("SLURM_STEP_NUM_NODES", environ.get("SLURM_NNODES", "1")) == "1"
    name = environ.get("MASTER_ADDR", "")
    if not name and not one_machine:
        command = ["scontrol", "show", "hostnames", environ["SLURM_STEP_NODELIST"]]
        name = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.split()[
            0
        ]
    # Below the ephemeral ports, and different for the jobs and steps that may share a node.
    own = 20000 + (int(environ.get("SLURM_JOB_ID", 0)) * 37 + int(environ.get("SLURM_STEP_ID", 0))) % 12000
    return _at_known_port(launch, one_machine, name, int(environ.get("MASTER_PORT", own)))
