"""The files through which one process talks to the command. They work across machines, with no collective."""

import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from autotest._recording.script.encoding import EventEncoder, decode
from autotest._recording.script.events import ENDED, Answer, Event, Hello

_CHUNK = 1 << 22  # bytes after which a new file begins, so that the reader can delete the old one
_PATIENCE = 3600  # seconds; only a command that was killed leaves a process waiting for so long
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
)


def events_file(folder: Path, process: str, chunk: int) -> Path:
    return folder / f"{process}.{chunk}.events"


def answers_file(folder: Path, process: str) -> Path:
    return folder / f"{process}.answers"


def silenced_file(folder: Path, process: str) -> Path:
    """It says that the process could not write an event. An empty file can be made on a full disk too."""
    return folder / f"{process}.silenced"


def stack_file(folder: Path, process: str) -> Path:
    return folder / f"{process}.stack"


def place() -> tuple[int, int] | None:
    """This process's rank and the number of ranks, if it has any."""
    dist = sys.modules.get("torch.distributed")
    if dist and hasattr(dist, "is_initialized") and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    for names in _VARIABLES:
        rank, world = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and world.isdecimal():
            return int(rank), int(world)
    return None


class Channel:
    """No file is made until there is something to say, since launchers and helpers run the probe too."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.pid = folder, os.getpid()
        self.process = f"{time.time_ns()}-{self.pid}"  # sorts in the order of starting
        self.hello: Hello | None = None
        self._lock = threading.Lock()
        self._encode, self._chunk, self._size, self._answered = EventEncoder(), 0, 0, 0

    def send(self, *events: Event) -> None:
        with self._lock:
            rank, world = place() or ((self.hello.rank, self.hello.world) if self.hello else (0, 1))
            if not self.hello or (rank, world) != (self.hello.rank, self.hello.world):
                version = str(getattr(sys.modules.get("torch"), "__version__", "0"))
                job = os.environ.get("MASTER_PORT", "")
                self.hello = Hello(rank, world, socket.gethostname(), self.pid, version, job)
                events = (self.hello, *events)
            if self._size > _CHUNK:
                self._chunk, self._size = self._chunk + 1, 0
            # A network file system shows a file to other machines once it is closed.
            with events_file(self.folder, self.process, self._chunk).open("a", encoding="ascii") as file:
                self._size += file.write("".join(f"{self._encode(event)}\n" for event in events))

    def answer(self) -> Answer:
        """Wait for the answer to the event that was sent last."""
        path = answers_file(self.folder, self.process)
        path.touch()
        wait = self._waiter(0.001)
        while True:
            with path.open("rb") as file:
                file.seek(self._answered)
                line = file.readline()
            if line.endswith(b"\n"):
                self._answered += len(line)
                return decode(Answer, line)
            wait()

    def wait_for_the_end(self) -> None:
        wait = self._waiter(0.05)
        while True:
            wait()

    def _waiter(self, pause: float) -> Callable[[], None]:
        """What it returns sleeps, and ends the process if the command has given it up."""
        start = time.monotonic()

        def wait() -> None:
            waited = time.monotonic() - start
            if waited > _PATIENCE or (self.folder / ENDED).exists() or not self.folder.exists():
                os._exit(0)
            time.sleep(min(pause + waited / 10, 0.05))

        return wait
