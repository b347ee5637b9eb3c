"""Where a worker is, in shared memory, so that its supervisor can still tell after it hung or died."""

import json
import mmap
import struct
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_HEADER = struct.Struct(
    "<dd??"
)  # start of the clock, seconds allowed, waiting for another rank, current page
_WAITING, _PAGE = 16, 17
_PAGE_SIZE = 1 << 16


@dataclass(frozen=True)
class Reading:
    elapsed: float
    allowed: float
    waiting: bool
    position: dict[str, Any]


class Beacon:
    def __init__(self, path: Path) -> None:
        with path.open("a+b") as file:
            file.truncate(_HEADER.size + 2 * _PAGE_SIZE)
            self._memory = mmap.mmap(file.fileno(), 0)
        self._position: dict[str, Any] = {}

    def restart_clock(self, allowed: float) -> None:
        """The worker is making progress, and may take `allowed` seconds until it next says so."""
        # `pack_into` would clear the bytes first, and the supervisor may be reading.
        self._memory[:_WAITING] = struct.pack("<dd", time.monotonic(), allowed)

    @property
    def position(self) -> dict[str, Any]:
        return self._position

    def set_waiting(self, waiting: bool) -> None:
        self._memory[_WAITING] = waiting

    def move(self, **position: Any) -> None:
        """Publish a new position. The two pages take turns, so a kill never leaves half of one."""
        self._position = position
        text = json.dumps(position, default=vars).encode()
        if len(text) >= _PAGE_SIZE:
            text = json.dumps({**position, "inputs": position["inputs"][:16]}, default=vars).encode()
        page = not self._memory[_PAGE]
        start = _HEADER.size + page * _PAGE_SIZE
        self._memory[start : start + len(text) + 1] = text + b"\0"
        self._memory[_PAGE] = page

    def update(self, **changes: Any) -> None:
        self.move(**{**self._position, **changes})

    def read(self) -> Reading:
        while True:
            started, allowed, waiting, page = _HEADER.unpack_from(self._memory)
            start = _HEADER.size + page * _PAGE_SIZE
            text = self._memory[start : self._memory.find(b"\0", start)]
            try:
                return Reading(time.monotonic() - started, allowed, waiting, json.loads(text or b"{}"))
            except ValueError:  # the worker moved twice while we were reading
                continue

    def close(self) -> None:
        self._memory.close()
