"""Named pipes between the workers of one machine.

A message through the store takes four round trips to a third process, which is as long as a whole case.
"""

import fcntl
import os
import sys

from autotest._ranks.channel import Channel


class Pipe:
    """Carries lines from one writer to one reader. A long one takes the way through the store."""

    def __init__(self, path: str, detour: Channel) -> None:
        # With both ends open here, the peer's death looks like silence, and the supervisor names that peer.
        self._descriptor = os.open(path, os.O_RDWR)
        self._lines = os.fdopen(self._descriptor, "rb")
        self._detour = detour
        room = fcntl.fcntl(self._descriptor, fcntl.F_GETPIPE_SZ) if sys.platform == "linux" else 1 << 14
        self._longest = room // 4  # so that two ranks never wait for each other to read

    def write(self, line: bytes) -> None:
        if len(line) >= self._longest:
            self._detour.write(line)
            line = b""
        os.write(self._descriptor, line + b"\n")

    def read(self) -> bytes:
        return self._lines.readline()[:-1] or self._detour.read()
