"""Several machines with one `--out`. The first command there checks the ranks of all."""

import fcntl
import time
from pathlib import Path

from autotest._core.disk import write_whole
from autotest._recording.script.encoding import decode, encode
from autotest._recording.script.events import ENDED, Orders
from autotest._runs.commands import Command
from autotest._runs.launching.job import Job
from autotest._runs.launching.run import EVENTS, JOINED

RUN = Path("runs", "run")  # the output of the run under test
_ORDERS = "orders.json"


class OutFolder:
    """Holds the folder's lock until the process ends, if it is the first to ask."""

    def __init__(self, out: Path) -> None:
        out.mkdir(parents=True, exist_ok=True)
        self._out, self._events, self._lock = out, out / RUN / EVENTS, (out / ".lock").open("a")
        if is_first := self._try_lock():
            (self._events / _ORDERS).unlink(missing_ok=True)
        self.is_first = is_first

    def _try_lock(self) -> bool:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def invite(self, orders: Orders) -> None:
        write_whole(self._events / _ORDERS, encode(orders))

    def join(self, command: Command, name: str) -> int | None:
        """Run the command, and wait for the first one's report. Returns the status if none came.

        Raises `ValueError` if the folder's owner is no `watch` that others can join.
        """
        time.sleep(0.2)  # for the owner to delete what a killed run has left
        deadline = time.monotonic() + 30
        while not (self._events / _ORDERS).exists():
            if time.monotonic() > deadline or self._try_lock():
                raise ValueError(f"another command of autotest is using {self._out}; give another --out")
            time.sleep(0.1)
        orders = decode(Orders, (self._events / _ORDERS).read_bytes())
        (self._events / JOINED).touch()
        job = Job(command, orders, self._out / "runs" / name, shows_output=True, has_input=True)
        try:
            while job.statuses() == [None] and self._events.exists() and not (self._events / ENDED).exists():
                time.sleep(0.1)
            [status] = job.statuses()
        finally:
            job.end()
        deadline = time.monotonic() + 60
        while not self._try_lock():
            if status and time.monotonic() > deadline:
                return status
            time.sleep(0.1)
        return None
