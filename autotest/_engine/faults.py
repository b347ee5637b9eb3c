"""Run a case again after it cost its workers, from the supervisor's account of each hang or crash."""

from typing import Any

from autotest._engine.settle import BODY
from autotest._findings import Finding, Input
from autotest._proxy.recorder import Limits

_MOST_FAULTS = 20  # in one unit; then it ends at its first


def fault_finding(fault: dict[str, Any]) -> Finding:
    """The finding for a hang or a crash, from what its worker had published."""
    finding = Finding(fault["kind"], BODY, fault["ranks"], fault["message"], step=fault.get("step"))
    if fault["phase"] != "body":
        finding.op, finding.inputs = fault["op"], [Input(**each) for each in fault["inputs"]]
    if "stage" in fault:
        label_compiled(finding, *fault["stage"])
    return finding


def label_compiled(finding: Finding, backend: str, how: str) -> None:
    finding.backend = backend
    finding.message = f"compiled with {backend}, {how}; the eager run is right\n{finding.message}"


def cannot_run(faults: list[dict[str, Any]]) -> bool:
    """The body failed before its first step, or twice in one place."""
    places = [
        (fault.get("step"), fault.get("helper"), fault["phase"], *fault.get("stage", ())) for fault in faults
    ]
    return (None, None, "body") in [place[:3] for place in places] or len(set(places)) < len(places)


def fatal_to_reference(faults: list[dict[str, Any]]) -> str | None:
    kinds = [fault["kind"] for fault in faults if fault["phase"] == "reference"]
    return f"the reference itself ended in a {kinds[0]}" if kinds else None


def avoid(faults: list[dict[str, Any]], limits: Limits) -> None:
    """Run around the steps that killed a worker, to judge the others and to record the program."""
    limits.skip = {fault["step"] for fault in faults if fault["phase"] != "body"}
    stops = [
        fault.get("step") for fault in faults if fault["phase"] != "target" or len(faults) > _MOST_FAULTS
    ]
    limits.last = min((step for step in stops if step is not None), default=None)
    limits.last_helper = min((fault["helper"] for fault in faults if fault.get("helper")), default=None)
