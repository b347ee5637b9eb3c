"""Join the supervisors of a run. Rank 0's leads, and the others follow until it has reported."""

import ctypes
import os
import signal
import socket
import sys
import time
from typing import Any, NoReturn

from autotest._ranks.agent import SILENCE_SECONDS, Agent
from autotest._ranks.channel import ToLeader
from autotest._ranks.launchers import Launch
from autotest._ranks.leader import Leader
from autotest._ranks.store import Address, open_store
from autotest._ranks.zygote import Zygote

_LEADER_LOST = 3
_INTERRUPTED = 2


def _join(number: int, address: Address, zygote: Zygote, hello: Any) -> tuple[Agent, Any]:
    agent, store = Agent(number, address, zygote), address.connect()
    machine = f"{socket.gethostname()} {os.environ.get('GROUP_RANK', '')}".strip()
    about = {"machine": machine, "by_loopback": address.is_loopback, "hello": hello}
    ToLeader(store, f"supervisor {number}").tell("hello", agent=number, **about)
    return agent, store


def interrupt(*_: Any) -> None:
    """The leader's handler for SIGTERM, after which it still reports."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt("SIGTERM")


class Leading:
    """Rank 0's supervisor, or the only one."""

    def __init__(self, launch: Launch | None, size: int, zygote: Zygote, hello: Any) -> None:
        self._zygote = zygote
        server, address = open_store(launch)
        self.leader = Leader(server, address, size, size if launch else 1)
        self._agent, _ = _join(0, address, zygote, hello)

    def close(self, status: int) -> None:
        sys.stdout.flush()
        self.leader.close(status)
        self._agent.join()
        self._zygote.close()


def follow(launch: Launch, zygote: Zygote, hello: Any) -> NoReturn:
    """Serve the leader, and exit with its status. The zygote follows by itself if this ends another way.

    Not before it has reported, because a launcher kills all ranks when one exits. And not by returning,
    because then this rank's plugins would write their empty reports over the leader's.
    """
    status = _LEADER_LOST
    try:
        agent, store = _join(launch.rank, open_store(launch)[1], zygote, hello)
        signals: list[float] = []
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: signals.append(time.monotonic()))
        told = False
        while not agent.finished.wait(0.1) and time.monotonic() - agent.last_contact < SILENCE_SECONDS:
            if signals and not told:
                ToLeader(store, f"signal {launch.rank}").tell("interrupted", agent=launch.rank)
                told, status = True, _INTERRUPTED
            if signals and time.monotonic() - signals[0] > SILENCE_SECONDS:
                break
        agent.finished.set()
        zygote.close()
        if agent.status is None:
            print(f"autotest: rank {launch.rank} has lost contact with rank 0", file=sys.stderr)
        else:
            status = agent.status
            agent.join()
            store.add(f"goodbye {launch.rank}", 1)
            if launch.launcher == "mpi":
                # MPICH signs off in a C exit handler. Without it, mpiexec kills rank 0 and its status.
                ctypes.CDLL(None).exit(status)
    except KeyboardInterrupt:
        status = _INTERRUPTED
    except Exception as error:
        if status == _LEADER_LOST:
            print(f"autotest: rank {launch.rank} cannot reach rank 0: {error}", file=sys.stderr)
    finally:
        sys.stderr.flush()
        os._exit(status)
