"""What an unfinished run has done, so that the same command goes on from there."""

import hashlib
import json
from pathlib import Path
from typing import Any

from autotest._disk import write_whole
from autotest._engine.journal import read_journal
from autotest._report.outputs import Outputs


class Checkpoints:
    """The file's name depends on all that the results do. So no run resumes, or overwrites, another's."""

    def __init__(self, folder: Path, identity: Any, outputs: Outputs) -> None:
        self._outputs = outputs
        digest = hashlib.sha256(json.dumps(identity, default=str, sort_keys=True).encode()).hexdigest()
        self._path = folder / f".unfinished-{digest[:16]}.jsonl"

    @property
    def are_saved(self) -> bool:
        return not self._outputs.has_failed(self._path)

    def read(self) -> list[Any]:
        return list(map(json.loads, read_journal(self._path))) if self._path.exists() else []

    def append(self, entry: Any) -> None:
        """After a failure nothing more is appended, since a run resumes by the number of whole lines."""
        if not self.are_saved:
            return
        with self._outputs.writing(self._path), self._path.open("a", encoding="ascii") as file:
            file.write(json.dumps(entry, default=vars) + "\n")

    def replace(self, entry: Any) -> None:
        with self._outputs.writing(self._path):
            write_whole(self._path, json.dumps(entry, default=vars) + "\n")

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)
