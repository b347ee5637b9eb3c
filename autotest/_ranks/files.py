"""The files that a worker shares with its supervisor. They outlast the worker, whatever ends it."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotest._core.disk import cannot_write, is_full

_MOST_BYTES = 1 << 20
_ROOM = 16 << 20  # bytes; enough for the status files of the most ranks that one machine runs


def scratch_folder() -> Path:
    """A new folder for the workers' files: in the usual place, or in another if that has no room."""
    for place in (None, "/dev/shm", "/tmp", "/var/tmp"):
        with suppress(OSError):
            if shutil.disk_usage(place or tempfile.gettempdir()).free >= _ROOM:
                return Path(tempfile.mkdtemp(prefix="autotest-", dir=place))
    return Path(tempfile.mkdtemp(prefix="autotest-"))


@dataclass(frozen=True)
class WorkerFiles:
    """The files of one worker, which all start with its name."""

    folder: Path
    name: str

    def path(self, kind: str) -> Path:
        """`kind` is status, stack, stdout, stderr, or "from" and the rank that writes to that pipe."""
        return self.folder / f"{self.name}.{kind}"

    def take(self, kind: str) -> str:
        """What has been appended since the last time, or the end of that if it is very long."""
        if not self.path(kind).exists():
            return ""
        with self.path(kind).open("a+b") as file:
            start = max(0, file.tell() - _MOST_BYTES)
            file.seek(start)
            data = file.read()
            if data:
                file.truncate(0)
        return ("[...]" if start else "") + data.decode(errors="replace")

    def spare_output(self, report: Callable[[str], None]) -> None:
        """From now on, a `print` that the disk has no room for is lost and reported, and raises nothing.

        It would otherwise be taken for an error of the code that printed, which may be the target.
        """
        for kind, stream in (("stdout", sys.__stdout__), ("stderr", sys.__stderr__)):
            path = self.path(kind)
            if stream and path.exists() and os.path.samestat(os.fstat(stream.fileno()), path.stat()):
                raw: Any = getattr(stream.buffer, "raw", stream.buffer)
                raw.write = _sparing(raw.write, path, report)

    def remove(self) -> None:
        for path in self.folder.glob(f"{self.name}.*"):
            path.unlink()


def _sparing(write: Callable[[bytes], int], path: Path, report: Callable[[str], None]) -> Callable[..., int]:
    reported = False

    def sparing(data: bytes) -> int:
        nonlocal reported
        try:
            return write(data)
        except OSError as error:
            if not is_full(error):
                raise
            if not reported:
                reported = True
                report(cannot_write(path, error))
            return len(data)

    return sparing
