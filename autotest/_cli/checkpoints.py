"""What an unfinished run has done, so that the same command goes on from there."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autotest._core.disk import package_path, write_whole
from autotest._engine.recovery.journal import read_journal
from autotest._engine.recovery.loaded_code import Fingerprints, fingerprint
from autotest._report.stored.outputs import Outputs


class Checkpoints:
    """The file's name depends on the command line, so no run resumes, or overwrites, another's.

    Its entries hold the fingerprints of all code that had been loaded, since their results are about that.
    """

    def __init__(self, folder: Path, identity: Any, outputs: Outputs) -> None:
        self._outputs = outputs
        digest = hashlib.sha256(json.dumps(identity, default=str, sort_keys=True).encode()).hexdigest()
        self._path = folder / f".unfinished-{digest[:16]}.jsonl"
        self._code: set[tuple[str, str]] = set()
        self._saved_code: set[tuple[str, str]] = set()

    @property
    def are_saved(self) -> bool:
        return not self._outputs.has_failed(self._path)

    def note_code(self, loaded: Fingerprints) -> None:
        self._code.update((file, found) for file, found in loaded)

    def resume(
        self, users_code: Fingerprints, despite_changes: bool, others: Mapping[str, str] | None = None
    ) -> list[Any]:
        """The entries to go on from. There are none if the code has changed, unless the user says so.

        `users_code` is what the command line has loaded now, which may have other files than it had then.
        `others` has the present fingerprints of what is no file.
        """
        entries = list(map(json.loads, read_journal(self._path))) if self._path.exists() else []
        tested = {(file, found) for entry in entries for file, found in entry["code"]}
        changed = [
            file for file, found in sorted(tested) if ((others or {}).get(file) or fingerprint(file)) != found
        ]
        changed += [file for file, found in users_code if (file, found) not in tested]
        if entries and changed and not despite_changes:
            print(
                f"starting afresh: {package_path(changed[0])} has changed since the unfinished run "
                "(--resume keeps such a run's results)",
                flush=True,
            )
            self.remove()
            return []
        self._code |= tested
        self._saved_code = tested
        return entries

    def append(self, entry: dict[str, Any]) -> None:
        """After a failure nothing more is appended, since a run resumes by the number of whole lines."""
        if not self.are_saved:
            return
        code, self._saved_code = sorted(self._code - self._saved_code), set(self._code)
        with self._outputs.writing(self._path), self._path.open("a", encoding="ascii") as file:
            file.write(json.dumps(entry | {"code": code}, default=vars) + "\n")

    def replace(self, entry: dict[str, Any]) -> None:
        with self._outputs.writing(self._path):
            write_whole(self._path, json.dumps(entry | {"code": list(self._code)}, default=vars) + "\n")

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)
