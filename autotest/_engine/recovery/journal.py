"""What lets a test go on after its workers were replaced.

The engine is deterministic, so new workers just run the test again. Each *run* (a case, or an attempt
at shrinking) has an id. Those that finished are answered from the journal, and the one that
killed a worker is known by the supervisor's account of the fault.
"""

import itertools
import json
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autotest._core.disk import cannot_write
from autotest._core.findings import Finding, Tally
from autotest._engine.outcome import Outcome
from autotest._engine.recovery.faults import CaseFault
from autotest._ranks.channel import encoded

Tell = Callable[..., None]  # see `Worker.tell`


class Journal:
    """The outcomes of a test's finished runs, and the faults that its workers have met."""

    def __init__(
        self, lines: list[str], faults: list[CaseFault], path: Path | None, tell: Tell | None = None
    ) -> None:
        """Only rank 0 has a `path` to write to. If that fails, `tell` takes its lines to the supervisor."""
        self._path, self._tell, self._failure = path, tell, ""
        self._done = dict(map(json.loads, lines))
        self._faults = faults
        self._file: int | None = None

    @classmethod
    def of_job(cls, job: dict[str, Any], rank: int, tell: Tell | None = None) -> "Journal":
        """The journal of the job that `RemoteTest` sent."""
        faults = [CaseFault(**fault) for fault in job["faults"]]
        return cls(job["journal"], faults, None if rank else Path(job["journal_file"]), tell)

    def faults(self, run_id: str) -> list[CaseFault]:
        return [fault for fault in self._faults if fault.run_id == run_id]

    def recall(self, run_id: str) -> Outcome | None:
        """A worker can die after rank 0 has finished the run. Then the entry does not know, and is void."""
        entry = self._done.get(run_id)
        return (
            Outcome.from_json(entry) if entry and len(entry["faults"]) == len(self.faults(run_id)) else None
        )

    def record(self, run_id: str, outcome: Outcome) -> None:
        if self._path is None:
            return
        line = encoded([run_id, outcome])
        if not self._failure:
            try:
                return self._append(self._path, line + b"\n")
            except OSError as error:
                if self._tell is None:
                    raise
                self._failure = cannot_write(self._path, error)
        assert self._tell is not None
        self._tell("journal", line=line.decode(), why=self._failure)

    def _append(self, path: Path, line: bytes) -> None:
        if self._file is None:
            self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            weakref.finalize(self, os.close, self._file)
        while line:
            line = line[os.write(self._file, line) :]


def read_journal(path: Path) -> list[str]:
    """The lines that were written whole. The file is cut back to them, ready for more."""
    lines = path.read_text(encoding="ascii").split("\n")[:-1]
    os.truncate(path, sum(len(line) + 1 for line in lines))
    return lines


def before_run(lines: list[str], run_id: str) -> list[str]:
    """The lines up to that of a run. Workers may finish it, and later ones, before their kill arrives."""
    return list(itertools.takewhile(lambda line: json.loads(line)[0] != run_id, lines))


def tally_so_far(lines: list[str]) -> Tally:
    """The tally of the journal's finished cases, for a test that never came to its end."""
    tally, findings = Tally(), dict[Any, Finding]()
    for entry in dict(map(json.loads, lines)).values():
        if (outcome := Outcome.from_json(entry)).counted:
            outcome.add_to(tally)
            for finding in outcome.findings:
                findings.setdefault((finding.identity, finding.layout_class), finding)
    tally.findings = list(findings.values())
    return tally
