"""What became of each call of a case, by op and layout class."""

from collections.abc import Collection, Sequence
from typing import Any

from autotest._engine.settle import BODY
from autotest._findings import SILENT_KINDS, CallCounts, Finding, count_call, layout_class
from autotest._oracle.judge import Verdict
from autotest._oracle.trace import Trace
from autotest._program.steps import Call, needed_steps, step_name


def count_clean(trace: Trace) -> CallCounts:
    """The counts that hold if the screen clears the case, so that they can travel with its one exchange."""
    return _counts(trace, _right(trace, set(range(len(trace.program))) - trace.skipped))


def count_judged(trace: Trace, verdict: Verdict) -> CallCounts:
    """What went wrong in a backward pass counts against the forward call, which then is not right."""
    # A backward pass through a faulty step may have left some of its gradients unjudged.
    results = _right(trace, verdict.cleared, gradients=not verdict.findings)
    results |= {at: ["unsupported"] for at in verdict.declined}
    unplaced = []
    for finding, witness in sorted(verdict.findings, key=lambda each: each[0].kind in SILENT_KINDS):
        if (at := _blamed(trace, finding, witness)) is None:
            unplaced.append(finding)
        else:
            results[at] = [_result(finding)]
    return count_findings(unplaced, _counts(trace, results))


def count_findings(findings: Sequence[Finding], counts: CallCounts) -> CallCounts:
    """Add findings that have no step in a program."""
    for finding in findings:
        if finding.op != BODY:
            count_call(counts, finding.op, finding.layout_class, _result(finding))
    return counts


def _result(finding: Finding) -> str:
    return "silent" if finding.kind in SILENT_KINDS else "loud"


def _right(trace: Trace, cleared: Collection[int], gradients: bool = True) -> dict[int, list[str]]:
    """A call that gave nothing to compare is not right, only harmless."""
    calls = {
        at: step
        for at in cleared
        if isinstance(step := trace.program[at], Call) and (trace.expected.get(at) or step.must_raise)
    }
    passes = [at for at, call in calls.items() if call.gradients is not None and not call.must_raise]
    passed = set(needed_steps(trace.program, passes)) if passes and gradients else set()
    return {
        at: ["right", "with_gradient"]
        if at in passed and (call.differentiable or at in passes)
        else ["right"]
        for at, call in calls.items()
    }


def _blamed(trace: Trace, finding: Finding, witness: dict[str, Any]) -> int | None:
    """A hang or a crash in a backward pass knows its forward call only by op and inputs."""
    if "blamed" in witness:
        return witness["blamed"]
    alike = [
        at
        for at, step in enumerate(trace.program[: 0 if finding.step is None else finding.step + 1])
        if step_name(step) == finding.op and trace.seen.inputs[at] == finding.inputs
    ]
    return max(alike, default=None)


def _counts(trace: Trace, results: dict[int, list[str]]) -> CallCounts:
    counts: CallCounts = {}
    for at, names in sorted(results.items()):
        layout = layout_class({key for tensor in trace.seen.inputs[at] for key in tensor.classes})
        for name in names:
            count_call(counts, step_name(trace.program[at]), layout, name)
    return counts
