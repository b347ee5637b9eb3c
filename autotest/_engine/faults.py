"""Run a case again after it cost its workers, from the supervisor's account of each hang or crash."""

from dataclasses import replace
from typing import Any

from autotest._engine.settle import BODY
from autotest._findings import Finding, Input
from autotest._proxy.recorder import Limits
from autotest._ranks.diagnosis import IN_ALL, STILL

_MOST_FAULTS = 20  # in one run; then it ends at its first
_MOST_JUDGED = 1000  # steps of a body that ran out of time

# The causes of a `hang` that is not one of a step.
OVERRAN = "out of time"  # the body as a whole took too long
ENDLESS = "never prepared"  # one trace, compilation or import took most of the budget, and did not end
INTERRUPTED = "out of budget"  # no finding: it only marks a case that was given up; see `budgeted.py`


def fault_finding(fault: dict[str, Any]) -> Finding:
    """The finding for a hang or a crash, from what its worker had published."""
    finding = Finding(fault["kind"], BODY, fault["ranks"], fault["message"], step=fault.get("step"))
    if "budget" in fault and not fault["endless"]:
        return replace(finding, cause=INTERRUPTED)
    finding.cause = ENDLESS if "budget" in fault else OVERRAN if "overran" in fault else ""
    if fault["phase"] != "body":
        finding.op, finding.inputs = fault["op"], [Input(**each) for each in fault["inputs"]]
    if "stage" in fault:
        label_compiled(finding, *fault["stage"])
    return finding


def label_compiled(finding: Finding, backend: str, how: str) -> None:
    finding.backend = backend
    finding.message = f"compiled with {backend}, {how}; the eager run is right\n{finding.message}"


def cannot_run(faults: list[dict[str, Any]]) -> bool:
    """The body failed before its first step, or twice in one place, or twice for lack of time."""
    if any(sum(lack in fault for fault in faults) > 1 for lack in ("overran", "budget")):
        return True
    places = [
        (fault.get("step"), fault.get("helper"), fault["phase"], *fault.get("stage", ())) for fault in faults
    ]
    return (None, None, "body") in [place[:3] for place in places] or len(set(places)) < len(places)


def fatal_to_reference(faults: list[dict[str, Any]]) -> str | None:
    """Why a generated case is given up: no person wrote its body, and the target is not at fault."""
    if any("overran" in fault and "stage" not in fault for fault in faults):
        return "the case ran out of time, although none of its steps hung"
    kinds = [fault["kind"] for fault in faults if fault["phase"] == "reference" and "budget" not in fault]
    return f"the reference itself ended in a {kinds[0]}" if kinds else None


def avoid(faults: list[dict[str, Any]], limits: Limits) -> None:
    """Run around the steps that killed a worker, to judge the others and to record the program."""
    limits.skip = {fault["step"] for fault in faults if fault["phase"] != "body"}
    stops = [
        _last_step(fault, limits.lockstep)
        for fault in faults
        if fault["phase"] != "target" or "budget" in fault or len(faults) > _MOST_FAULTS
    ]
    if any(fault.get("overran") == IN_ALL for fault in faults) and limits.only is None:
        limits.only = range(_MOST_JUDGED)
    limits.last = min((step for step in stops if step is not None), default=None)
    limits.last_helper = min((fault["helper"] for fault in faults if fault.get("helper")), default=None)


def _last_step(fault: dict[str, Any], lockstep: bool) -> int | None:
    """A body that ran out of time would do so again, so only its first steps run.

    In lockstep each step has its own time, and the body must get to every helper that it has called.
    """
    step = fault.get("step")
    if step is None or "overran" not in fault or lockstep:
        return step
    return min(step if fault["overran"] == STILL else step // 2, _MOST_JUDGED)
