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
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from autotest._disk import cannot_write
from autotest._engine.error_signature import error_signature
from autotest._findings import (
    CALL_KEYS,
    CallCounts,
    Finding,
    Gradients,
    References,
    Tally,
    add_calls,
    add_references,
)
from autotest._ranks.channel import encoded

Tell = Callable[..., None]  # see `Worker.tell`


@dataclass
class Outcome:
    status: str  # checked, rejected or unsupported; "empty" if it compared nothing
    reasons: list[str] = field(default_factory=list)  # for all that was not checked
    findings: list[Finding] = field(default_factory=list)
    layouts: dict[str, int] = field(default_factory=dict)
    calls: CallCounts = field(default_factory=dict)
    backward_calls: CallCounts = field(default_factory=dict)
    gradients: dict[str, Gradients] = field(default_factory=dict)  # under the decorated function's name
    caught: dict[str, str] = field(default_factory=dict)  # see `Tally.caught`
    left_out: list[str] = field(default_factory=list)  # see `Case.left_out`
    references: References = field(default_factory=dict)
    choices: list[dict[str, int]] = field(default_factory=list)  # for each case of the run
    options: dict[str, int] = field(default_factory=dict)  # how many values each choice can take
    steps: int = 0
    elements: int = 0  # see `Trace.elements`
    repeats: int = 0  # of random ops
    models: list[dict[str, Any]] = field(default_factory=list)
    work: int = 0  # see `Target.work`
    needs: list[list[int]] = field(default_factory=list)  # for each finding, the steps that it depends on
    related: list[list[int]] = field(default_factory=list)  # for each case, what its calls of one op need
    faults: list[str] = field(default_factory=list)  # kinds
    refusals: int = 0  # further unsupported steps of a @globaltest, each of which counts as a case
    backward_declined: bool = False
    was_judged: bool = False  # the fast check did not clear it
    cut_short: bool = False  # see `settle.cut_short`
    compiled: bool = False  # it is the outcome of a compiled run, which is checked only if the backend ran
    counted: bool = False  # one of the test's own cases
    budget_used: float = 0.0  # rank 0's reading of `WorkerStatus.budget_used` at the end of the case
    input_layouts: list[str] = field(default_factory=list)  # only if the test has a backend to compile with
    notes: list[Any] = field(default_factory=list)  # what rank 0's body tells the plan

    @property
    def counts(self) -> bool:
        """Towards a test's `n`."""
        return self.status in ("checked", "unsupported")

    @property
    def is_clean(self) -> bool:
        return self.status == "checked" and not (self.findings or self.backward_declined)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Outcome":
        parts = {
            "findings": [Finding.from_json(each) for each in data["findings"]],
            "gradients": {name: Gradients(**each) for name, each in data["gradients"].items()},
        }
        return cls(**{**data, **parts})

    def add_to(self, tally: Tally) -> None:
        """All but the findings, which are shrunk before they are filed."""
        for found in self.findings:
            key = [*found.identity, error_signature(found), found.layout_class, *sorted(found.dtypes)]
            tally.sightings.setdefault(" ".join(key), replace(found, script=None, picture=None))
        tally.reasons.update(self.reasons)
        tally.models += self.models
        if self.status != "empty":
            tally.cases[self.status] += 1
        tally.cases["unsupported"] += self.refusals
        tally.caught |= self.caught
        tally.left_out.update(self.left_out)
        for name, each in self.gradients.items():
            tally.gradients.setdefault(name, Gradients(each.auto_backward)).add(each)
        if self.status != "rejected":
            tally.layouts.update(self.layouts)
        # A case that does not count vouches for nothing, but what it found is still reported.
        results = CALL_KEYS if self.counts else ("loud", "silent")
        add_calls(tally.calls, self.calls, results)
        add_calls(tally.backward_calls, self.backward_calls, results)
        judged = ("right", "silent") if self.counts else ("silent",)
        for op, row in self.references.items():
            if any(result in cell for cell in self.calls.get(op, {}).values() for result in judged):
                add_references(tally.references, {op: row})


class Journal:
    def __init__(
        self, lines: list[str], faults: list[dict[str, Any]], path: Path | None, tell: Tell | None = None
    ) -> None:
        """Only rank 0 has a `path` to write to. If that fails, `tell` takes its lines to the supervisor."""
        self._path, self._tell, self._failure = path, tell, ""
        self._done = dict(map(json.loads, lines))
        self._faults = faults
        self._file: int | None = None

    @classmethod
    def of_job(cls, job: dict[str, Any], rank: int, tell: Tell | None = None) -> "Journal":
        """From what `RemoteTest` sent."""
        return cls(job["journal"], job["faults"], None if rank else Path(job["journal_file"]), tell)

    def faults(self, run_id: str) -> list[dict[str, Any]]:
        return [fault for fault in self._faults if fault["run_id"] == run_id]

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
    """For a test that never came to its end."""
    tally, findings = Tally(), dict[Any, Finding]()
    for entry in dict(map(json.loads, lines)).values():
        if (outcome := Outcome.from_json(entry)).counted:
            outcome.add_to(tally)
            for finding in outcome.findings:
                findings.setdefault((finding.identity, finding.layout_class), finding)
    tally.findings = list(findings.values())
    return tally
