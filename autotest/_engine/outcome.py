"""What came of running a case, as plain data that all ranks share and the journal keeps."""

from dataclasses import dataclass, field, replace
from typing import Any

from autotest._core.findings import (
    CALL_KEYS,
    Comparisons,
    Gradients,
    Tally,
    add_calls,
    add_references,
)
from autotest._draw.choices import Choice
from autotest._engine.error_signature import error_signature


@dataclass
class Outcome(Comparisons):
    """The result of one run, which is one case, or several in a row of which the last counts."""

    status: str  # checked, rejected or unsupported; "empty" if it compared nothing
    reasons: list[str] = field(default_factory=list)  # for all that was not checked
    left_out: list[str] = field(default_factory=list)  # see `Case.left_out`
    choices: list[dict[str, int]] = field(default_factory=list)  # for each case of the run
    options: dict[str, Choice] = field(default_factory=dict)  # what each of those choices is about
    steps: int = 0
    is_split: bool = False  # some tensor was split or partial over two or more ranks
    elements: int = 0  # see `Trace.elements`
    repeats: int = 0  # of random ops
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
        options = {name: Choice(*choice) for name, choice in data["options"].items()}
        return cls(**{**cls._fields_from_json(data), "options": options})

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
        if tally.split_cases is not None:
            tally.split_cases += self.is_split and self.status == "checked"
            tally.declined_split_cases += self.is_split and self.status == "unsupported"
        tally.caught |= self.caught
        tally.left_out.update(self.left_out)
        for name, gradients in self.gradients.items():
            tally.gradients.setdefault(name, Gradients(gradients.auto_backward)).add(gradients)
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
