"""Where a worker is, in shared memory, so that its supervisor can still tell after it hung or died."""

import marshal
import mmap
import os
import struct
import sys
from dataclasses import dataclass
from pathlib import Path
from time import monotonic  # by name, since a test may replace the functions of `time`
from typing import Any

PATIENCE = 10  # times the timeout, for work that is more than one step, such as a fixture or judging a case

_CLOCK = struct.Struct("<dd")  # its start, and the seconds allowed
_WAITING = 16  # the byte that says whether it waits for another rank
_MOVES = slice(20, 24)  # how many positions it has published
_BUDGET, _BUDGET_AT = struct.Struct("<If"), 24  # a job's number, and the share of its budget that is used
_ACTIVITY, _ACTIVITY_AT = struct.Struct("<dfI"), 32  # when it was seen, `Reading.in_one_trace`, and its flags
_PAGES, _PAGE_SIZE = 48, 1 << 16
_HEAD = struct.Struct("<dB")  # of a page: when the worker last moved, and what `enter` has said since
_PHASES = ("", "reference", "target", "body")


@dataclass(frozen=True)
class Reading:
    """What a worker's status showed at one moment. All times are in seconds."""

    elapsed: float  # since the worker restarted its clock
    allowed: float  # 0 if its clock does not run
    waiting: bool
    position: dict[str, Any]
    unmoved: float  # since it published this position
    activity: int  # the flags of `activity.Activity`
    unobserved: float  # since `activity` was noted; it grows while the worker holds the GIL
    in_one_trace: float  # how long it has been tracing a decomposition for one choice of layouts


NO_READING = Reading(0, 0, False, {}, 0, 0, 0, 0)  # stands for a status file that could not be made


def _reserve(descriptor: int, path: Path) -> None:
    """Take the room at once. On a full disk, touching a sparse part of the file would end in SIGBUS."""
    size = _PAGES + 2 * _PAGE_SIZE
    try:
        if sys.platform != "linux":
            os.ftruncate(descriptor, size)
        elif os.fstat(descriptor).st_size < size:
            os.posix_fallocate(descriptor, 0, size)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


class WorkerStatus:
    """A worker's clock and position. The worker writes them, and the agent on its machine reads them."""

    def __init__(self, path: Path) -> None:
        with path.open("a+b") as file:
            _reserve(file.fileno(), path)
            self._memory = mmap.mmap(file.fileno(), 0)
        self._moves = memoryview(self._memory)[_MOVES].cast("I")
        self._position: dict[str, Any] = {}
        self._job = 0

    def restart_clock(self, allowed: float) -> None:
        """The worker is making progress, and may take `allowed` seconds until it next says so."""
        # `pack_into` would clear the bytes first, and the supervisor may be reading.
        self._memory[:_WAITING] = _CLOCK.pack(monotonic(), allowed)

    @property
    def position(self) -> dict[str, Any]:
        return self._position

    def set_waiting(self, waiting: bool) -> None:
        self._memory[_WAITING] = waiting

    def set_activity(self, flags: int, in_one_trace: float) -> None:
        self._memory[_ACTIVITY_AT:_PAGES] = _ACTIVITY.pack(monotonic(), in_one_trace, flags)

    def begin_job(self, job: int, budget_used: float) -> None:
        self._job = job
        self.set_budget_used(job, budget_used)

    def set_budget_used(self, job: int, share: float) -> None:
        """This is the one thing that the agent writes. The job's number exposes a write that comes late."""
        self._memory[_BUDGET_AT:_ACTIVITY_AT] = _BUDGET.pack(job, share)

    @property
    def budget_used(self) -> float:
        """The share of this test's budget for tracing and compiling that is gone, as the leader last said.

        Ranks hear of it at different moments, so they must act on one rank's reading.
        """
        job, share = _BUDGET.unpack_from(self._memory, _BUDGET_AT)
        return share if job == self._job else 0.0

    def move(self, **position: Any) -> None:
        """Publish a new position, which is plain data."""
        self._position = {}
        self.update(**position)

    def update(self, **changes: Any) -> None:
        """The two pages take turns, so a kill never leaves half of one."""
        self._position = position = self._position | changes
        head = _HEAD.pack(monotonic(), 0)
        data = head + marshal.dumps(position)  # many times in each case, for which JSON is too slow
        if len(data) > _PAGE_SIZE:
            data = head + marshal.dumps({**position, "inputs": position["inputs"][:16]})
        moves = self._moves[0] % (1 << 31) + 1
        start = _PAGES + moves % 2 * _PAGE_SIZE
        self._memory[start : start + len(data)] = data
        self._moves[0] = moves

    def enter(self, phase: str) -> None:
        """Like `update(phase=phase)` for a phase of a step, but without writing the whole position again."""
        self._position = {**self._position, "phase": phase}
        start = _PAGES + self._moves[0] % 2 * _PAGE_SIZE
        self._memory[start : start + _HEAD.size] = _HEAD.pack(monotonic(), _PHASES.index(phase))

    def read(self) -> Reading:
        moves, page = 0, _HEAD.pack(monotonic(), 0) + marshal.dumps({})
        while moves != self._moves[0]:  # again, if the worker moved meanwhile
            moves = self._moves[0]
            start = _PAGES + moves % 2 * _PAGE_SIZE
            page = self._memory[start : start + _PAGE_SIZE]
        started, allowed = _CLOCK.unpack_from(self._memory)
        observed, in_one_trace, flags = _ACTIVITY.unpack_from(self._memory, _ACTIVITY_AT)
        (moved, phase), position = _HEAD.unpack_from(page), marshal.loads(page[_HEAD.size :])
        if phase:
            position["phase"] = _PHASES[phase]
        now, waiting = monotonic(), bool(self._memory[_WAITING])
        return Reading(
            now - started, allowed, waiting, position, now - moved, flags, now - observed, in_one_trace
        )

    def close(self) -> None:
        self._moves.release()
        self._memory.close()
