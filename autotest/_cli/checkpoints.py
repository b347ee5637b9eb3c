"""What an unfinished run has done, so that the same command goes on from there."""

import hashlib
import json
from pathlib import Path
from typing import Any

from autotest._engine.journal import read_journal
from autotest._report.files import write_whole


class Checkpoints:
    """The file's name depends on all that the results do. So no run resumes, or overwrites, another's."""

    def __init__(self, folder: Path, identity: Any) -> None:
        digest = hashlib.sha256(json.dumps(identity, default=str, sort_keys=True).encode()).hexdigest()
        self._path = folder / f".unfinished-{digest[:16]}.jsonl"

    def read(self) -> list[Any]:
        return list(map(json.loads, read_journal(self._path))) if self._path.exists() else []

    def append(self, entry: Any) -> None:
        with self._path.open("a", encoding="ascii") as file:
            file.write(json.dumps(entry, default=vars) + "\n")

    def replace(self, entry: Any) -> None:
        write_whole(self._path, json.dumps(entry, default=vars) + "\n")

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)
