"""The files that a worker shares with its supervisor. They outlast the worker, whatever ends it."""

from dataclasses import dataclass
from pathlib import Path

_MOST_BYTES = 1 << 20


@dataclass(frozen=True)
class WorkerFiles:
    folder: Path
    name: str

    def path(self, kind: str) -> Path:
        """`kind` is beacon, stack, stdout, stderr, or "from" and the rank that writes to that pipe."""
        return self.folder / f"{self.name}.{kind}"

    def take(self, kind: str) -> str:
        """What has been appended since the last time, or the end of that if it is very long."""
        with self.path(kind).open("a+b") as file:
            start = max(0, file.tell() - _MOST_BYTES)
            file.seek(start)
            data = file.read()
            if data:
                file.truncate(0)
        return ("[...]" if start else "") + data.decode(errors="replace")

    def remove(self) -> None:
        for path in self.folder.glob(f"{self.name}.*"):
            path.unlink()
