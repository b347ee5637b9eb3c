"""Named pipes between the workers of one machine.

A message through the store takes four round trips to a third process, which is as long as a whole case.
"""

import fcntl
import os
import select
import sys
from time import monotonic  # by name, since a test may replace the functions of `time`

from autotest._ranks.channel import Channel

_SOON = 0.001  # seconds


class Pipe:
    """Carries lines from one writer to one reader. A long one takes the way through the store."""

    def __init__(self, path: str, detour: Channel) -> None:
        # With both ends open here, the peer's death looks like silence, and the supervisor names that peer.
        self._descriptor = os.open(path, os.O_RDWR)
        self._detour = detour
        self._room = fcntl.fcntl(self._descriptor, fcntl.F_GETPIPE_SZ) if sys.platform == "linux" else 1 << 14
        self._longest = self._room // 4  # so that two ranks never wait for each other to read
        self._arrivals = select.poll()
        self._arrivals.register(self._descriptor, select.POLLIN)
        self._unread = b""
        self._came_soon = False

    def write(self, line: bytes) -> None:
        if len(line) >= self._longest:
            self._detour.write(line)
            line = b""
        os.write(self._descriptor, line + b"\n")

    def read(self) -> bytes:
        while b"\n" not in self._unread:
            self._unread += self._next_bytes()
        line, _, self._unread = self._unread.partition(b"\n")
        return line or self._detour.read()

    def _next_bytes(self) -> bytes:
        """Waking a reader costs the writer 0.1 ms, so it stays awake for as long as the waits are short."""
        deadline = monotonic() + _SOON
        while self._came_soon and not self._arrivals.poll(0) and monotonic() < deadline:
            os.sched_yield()
        data = os.read(self._descriptor, self._room)
        self._came_soon = monotonic() < deadline
        return data
