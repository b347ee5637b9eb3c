"""Run a case again after it cost its workers, from the supervisor's account of each hang or crash."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from autotest._core.findings import BODY, Finding, Input
from autotest._proxy.target.recorder import Limits
from autotest._ranks.diagnosis import IN_ALL, STILL, Fault

_MOST_FAULTS = 20  # in one run; then it ends at its first
_MOST_JUDGED = 1000  # steps of a body that ran out of time

# The causes of a `hang` that is not one of a step.
OVERRAN = "out of time"  # the body as a whole took too long
ENDLESS = "never prepared"  # one trace, compilation or import took most of the budget, and did not end
INTERRUPTED = "out of budget"  # no finding: it only marks a case that was given up; see `budgeted.py`


@dataclass(frozen=True)
class CaseFault:
    """A `Fault` that happened within a case, as the workers that replace the lost ones are told of it."""

    kind: str
    ranks: list[int]
    message: str
    overran: str
    budget: str
    endless: bool
    # The rest is the position that the worker had published.
    run_id: str
    phase: str  # "body", "reference" or "target"
    step: int | None = None
    helper: int | None = None  # the last call of a helper that had returned
    op: str = ""
    inputs: list[dict[str, Any]] = field(default_factory=list)
    stage: list[str] | None = None  # in a compiled run: the backend's name, and how it was used
    rejects: bool = False  # a device-side assert, in a call that must raise; that is no finding

    @classmethod
    def of(cls, fault: Fault) -> "CaseFault":
        known = vars(fault) | fault.position
        return cls(**{name: value for name, value in known.items() if name in cls.__annotations__})

    def finding(self) -> Finding:
        finding = Finding(self.kind, BODY, self.ranks, self.message, step=self.step)
        if self.budget and not self.endless:
            return replace(finding, error_type=INTERRUPTED)
        finding.error_type = ENDLESS if self.budget else OVERRAN if self.overran else ""
        if self.phase != "body":
            finding.op, finding.inputs = self.op, [Input(**given) for given in self.inputs]
        if self.stage:
            label_compiled(finding, *self.stage)
        return finding


def label_compiled(finding: Finding, backend: str, how: str) -> None:
    finding.backend = backend
    finding.message = f"compiled with {backend}, {how}; the eager run is right\n{finding.message}"


def cannot_run(faults: Sequence[CaseFault]) -> bool:
    """Whether the body failed before its first step, or twice in one place, or twice for lack of time."""
    if sum(bool(fault.overran) for fault in faults) > 1 or sum(bool(fault.budget) for fault in faults) > 1:
        return True
    places = [(fault.step, fault.helper, fault.phase, *(fault.stage or ())) for fault in faults]
    return (None, None, "body") in [place[:3] for place in places] or len(set(places)) < len(places)


def fatal_to_reference(faults: Sequence[CaseFault]) -> str | None:
    """Why a generated case is given up: no person wrote its body, and the target is not at fault."""
    if any(fault.overran and not fault.stage for fault in faults):
        return "the case ran out of time, although none of its steps hung"
    kinds = [fault.kind for fault in faults if fault.phase == "reference" and not fault.budget]
    return f"the reference itself ended in a {kinds[0]}" if kinds else None


def avoiding(faults: Sequence[CaseFault], limits: Limits) -> Limits:
    """Limits that leave out the steps which killed a worker, so that the case's other findings are kept."""
    is_hopeless = len(faults) > _MOST_FAULTS
    ending = (fault for fault in faults if fault.phase != "target" or fault.budget or is_hopeless)
    stops = [step for fault in ending if (step := _last_step(fault, limits.lockstep)) is not None]
    is_too_long = limits.only is None and any(fault.overran == IN_ALL for fault in faults)
    return replace(
        limits,
        only=range(_MOST_JUDGED) if is_too_long else limits.only,
        skip={fault.step for fault in faults if fault.phase != "body" and fault.step is not None},
        last=min(stops, default=None),
        last_helper=min((fault.helper for fault in faults if fault.helper), default=None),
    )


def _last_step(fault: CaseFault, lockstep: bool) -> int | None:
    """A body that ran out of time would do so again, so only its first steps run.

    In lockstep each step has its own time, and the body must get to every helper that it has called.
    """
    if fault.step is None or not fault.overran or lockstep:
        return fault.step
    return min(fault.step if fault.overran == STILL else fault.step // 2, _MOST_JUDGED)
