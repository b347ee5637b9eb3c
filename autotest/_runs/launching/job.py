"""The processes of one command: their environment, their output and their end."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

from autotest._recording import script
from autotest._recording.script.encoding import encode
from autotest._recording.script.events import VARIABLE, Orders
from autotest._runs.commands import Command
from autotest._runs.launching.terminal import pass_on, whole_lines

_BOOT = str(Path(script.__file__).parent / "boot")
_MARK = "AUTOTEST_JOB"  # finds a process again after it has left its parent and its session
_GRACE = 3.0  # seconds between SIGTERM and SIGKILL
_TAIL = 4000  # bytes of output


class CannotStart(Exception):
    """The command's program cannot be run. The message says why."""


def _reserved_port() -> socket.socket:
    """It does not listen, so rank 0 still can. No other process is given the port while that rank starts."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


def _as_torchrun(ranks: int, port: int, env: Mapping[str, str]) -> list[dict[str, str]]:
    shared = {
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(ranks)),
        **dict.fromkeys(("GROUP_RANK", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), "0"),
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": uuid.uuid4().hex,
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }
    if ranks > 1 and "OMP_NUM_THREADS" not in env:
        shared["OMP_NUM_THREADS"] = "1"
    return [shared | dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)) for rank in range(ranks)]


class Job:
    """Each process's output goes to a file in `logs`, and to ours as it comes if `shows_output`."""

    def __init__(
        self, command: Command, orders: Orders, logs: Path, shows_output: bool, has_input: bool
    ) -> None:
        self.shows_output, self._mark = shows_output, uuid.uuid4().hex
        self.processes: list[subprocess.Popen[bytes]] = []
        self._tails: dict[tuple[int, int], bytes] = {}
        self._copiers: list[threading.Thread] = []
        self._seen: set[psutil.Process] = set()
        env = {
            "PYTHONUNBUFFERED": "1",
            **os.environ,
            **command.env,
            VARIABLE: encode(orders),
            _MARK: self._mark,
        }
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [_BOOT, env.get("PYTHONPATH")]))
        logs.mkdir(parents=True, exist_ok=True)
        self._port = _reserved_port()
        by_rank = _as_torchrun(command.ranks, self._port.getsockname()[1], env) if command.ranks else [{}]
        for number, own in enumerate(by_rank):
            log = logs / (f"rank-{number}.log" if command.ranks else "output.log")
            log.write_bytes(b"")
            try:
                process = subprocess.Popen(
                    command.words,
                    env=env | own,
                    stdin=None if has_input and not number else subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    start_new_session=True,  # Ctrl-C is ours to pass on
                )
            except OSError as error:
                self.end(at_once=True)
                raise CannotStart(f"cannot run {command.words[0]!r}: {error.strerror}") from None
            self.processes.append(process)
            for stream, source in ((1, process.stdout), (2, process.stderr)):
                copier = threading.Thread(
                    target=self._copy, args=(source, (number, stream), log), daemon=True
                )
                self._copiers.append(copier)
                copier.start()

    def _copy(self, source: IO[bytes], which: tuple[int, int], log: Path) -> None:
        """The script must go on even if our terminal has gone, or the disk is full."""
        with source:
            for data in whole_lines(source.fileno()):
                self._tails[which] = (self._tails.get(which, b"") + data)[-_TAIL:]
                with suppress(OSError), log.open("ab") as file:
                    file.write(data)
                if self.shows_output:
                    pass_on(data, sys.stdout if which[1] == 1 else sys.stderr)

    def statuses(self) -> list[int | None]:
        return [process.poll() for process in self.processes]

    def last_words(self, number: int) -> str:
        """The end of a process's standard error, or else of its standard output."""
        tail = self._tails.get((number, 2), b"").strip() or self._tails.get((number, 1), b"").strip()
        return "\n".join(tail.decode(errors="replace").splitlines()[-20:])

    def drain(self, seconds: float = 1.0) -> None:
        """Wait for the output of processes that have ended."""
        for number, copier in enumerate(self._copiers):
            if self.processes[number // 2].poll() is not None:
                copier.join(seconds / len(self._copiers))

    def _family(self) -> list[psutil.Process]:
        """All that the command has started on this machine, and that still runs."""
        for process in self.processes:
            if process.poll() is None:
                with suppress(psutil.Error):
                    own = psutil.Process(process.pid)
                    self._seen |= {own, *own.children(recursive=True)}
        for other in psutil.process_iter():
            with suppress(psutil.Error):
                if other.environ().get(_MARK) == self._mark:
                    self._seen.add(other)
        return [process for process in self._seen if is_running(process)]

    def end(self, at_once: bool = False, first: int = signal.SIGTERM) -> None:
        """A launcher gets the time to end its ranks on other machines. What they say then is not shown."""
        self.drain()
        family, self.shows_output = self._family(), False
        for number in [signal.SIGKILL] * 2 if at_once else [first, signal.SIGKILL, signal.SIGKILL]:
            _signal(family, number)
            deadline = time.monotonic() + _GRACE
            while any(map(is_running, family)) and time.monotonic() < deadline:
                time.sleep(0.01)
            family = family and self._family()  # one may have forked meanwhile
        self.statuses()
        self._port.close()


def is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _signal(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)
