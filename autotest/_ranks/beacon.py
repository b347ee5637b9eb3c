"""Where a worker is, in shared memory, so that its supervisor can still tell after it hung or died."""

import marshal
import mmap
import struct
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_CLOCK = struct.Struct("<dd")  # its start, and the seconds allowed
_WAITING = 16  # the byte that says whether it waits for another rank
_MOVES = slice(20, 24)  # how many positions it has published
_PAGES, _PAGE_SIZE = 24, 1 << 16


@dataclass(frozen=True)
class Reading:
    elapsed: float
    allowed: float
    waiting: bool
    position: dict[str, Any]


class Beacon:
    def __init__(self, path: Path) -> None:
        with path.open("a+b") as file:
            file.truncate(_PAGES + 2 * _PAGE_SIZE)
            self._memory = mmap.mmap(file.fileno(), 0)
        self._moves = memoryview(self._memory)[_MOVES].cast("I")
        self._position: dict[str, Any] = {}

    def restart_clock(self, allowed: float) -> None:
        """The worker is making progress, and may take `allowed` seconds until it next says so."""
        # `pack_into` would clear the bytes first, and the supervisor may be reading.
        self._memory[:_WAITING] = _CLOCK.pack(time.monotonic(), allowed)

    @property
    def position(self) -> dict[str, Any]:
        return self._position

    def set_waiting(self, waiting: bool) -> None:
        self._memory[_WAITING] = waiting

    def move(self, **position: Any) -> None:
        """Publish a new position, which is plain data."""
        self._position = {}
        self.update(**position)

    def update(self, **changes: Any) -> None:
        """The two pages take turns, so a kill never leaves half of one."""
        self._position = position = self._position | changes
        data = marshal.dumps(position)  # many times in each case, for which JSON is too slow
        if len(data) > _PAGE_SIZE:
            data = marshal.dumps({**position, "inputs": position["inputs"][:16]})
        moves = self._moves[0] % (1 << 31) + 1
        start = _PAGES + moves % 2 * _PAGE_SIZE
        self._memory[start : start + len(data)] = data
        self._moves[0] = moves

    def read(self) -> Reading:
        moves, page = 0, marshal.dumps({})
        while moves != self._moves[0]:  # again, if the worker moved meanwhile
            moves = self._moves[0]
            start = _PAGES + moves % 2 * _PAGE_SIZE
            page = self._memory[start : start + _PAGE_SIZE]
        started, allowed = _CLOCK.unpack_from(self._memory)
        return Reading(time.monotonic() - started, allowed, bool(self._memory[_WAITING]), marshal.loads(page))

    def close(self) -> None:
        self._moves.release()
        self._memory.close()
