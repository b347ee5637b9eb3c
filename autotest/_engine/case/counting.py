"""What became of each call of a case and of its backward pass, by op and layout class."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from autotest._core.findings import BODY, SILENT_KINDS, CallCounts, Finding, count_call, layout_class
from autotest._engine.case.gradient_paths import gives_gradients, vouched_for
from autotest._oracle.evidence.trace import Trace
from autotest._oracle.judge import Verdict
from autotest._program.steps import Call, step_name


@dataclass
class Counts:
    """The counts of one case. The report's `calls` and `backward_calls` are their sums."""

    calls: CallCounts = field(default_factory=dict)
    backward_calls: CallCounts = field(default_factory=dict)
    gradient_compared: bool = False


def count_clean(trace: Trace) -> Counts:
    """The counts that hold if the fast check clears the case. They travel with its one exchange."""
    right = _right(trace, set(range(len(trace.program))) - trace.skipped)
    vouched = _vouched(trace, right, ())
    return _counts(trace, dict.fromkeys(right, "right"), dict.fromkeys(vouched, "right"), bool(vouched))


def count_judged(trace: Trace, verdict: Verdict) -> Counts:
    """A finding in a backward pass counts against the forward call at fault, in both tables."""
    right = _right(trace, verdict.cleared)
    vouched = _vouched(trace, right, verdict.unjudged)
    forward = dict.fromkeys(right, "right")
    # A backward pass through a faulty step may have left some of its gradients unjudged.
    backward = dict.fromkeys(() if verdict.findings else vouched, "right")
    for refusal in verdict.refusals:
        if refusal.in_backward and refusal.step in verdict.cleared:
            backward[refusal.step] = "unsupported"
        else:
            forward[refusal.step] = "unsupported"
    unplaced, wrong_forward = [], set[int]()
    for proven in sorted(verdict.findings, key=lambda each: each.finding.kind in SILENT_KINDS):
        finding = proven.finding
        if (at := _blamed(trace, finding) if proven.blamed is None else proven.blamed) is None:
            unplaced.append(finding)
            continue
        forward[at] = _result(finding)
        if finding.in_backward and at in right:
            backward[at] = _result(finding)
        else:
            wrong_forward.add(at)
    backward = {at: result for at, result in backward.items() if at not in wrong_forward}
    compared = bool(vouched) or any(each.finding.kind == "gradient" for each in verdict.findings)
    counts = _counts(trace, forward, backward, compared)
    count_findings(unplaced, counts.calls)
    return counts


def count_findings(findings: Sequence[Finding], counts: CallCounts) -> CallCounts:
    """Add findings that have no step in a program."""
    for finding in findings:
        if finding.op != BODY:
            count_call(counts, finding.op, finding.layout_class, _result(finding))
    return counts


def _result(finding: Finding) -> str:
    return "silent" if finding.kind in SILENT_KINDS else "loud"


def _right(trace: Trace, cleared: Collection[int]) -> dict[int, Call]:
    """A call that gave nothing to compare is not right, only harmless."""
    return {
        at: step
        for at in cleared
        if isinstance(step := trace.program[at], Call) and (trace.expected.get(at) or step.must_raise)
    }


def _vouched(trace: Trace, right: dict[int, Call], unjudged: Collection[int]) -> set[int]:
    """The right calls through which a gradient was compared."""
    passes = (at for at, call in right.items() if gives_gradients(call))
    return {step for at in passes for step in vouched_for(trace.program, at, unjudged) if step in right}


def _blamed(trace: Trace, finding: Finding) -> int | None:
    """A hang or a crash in a backward pass knows its forward call only by op and inputs."""
    alike = [
        at
        for at, step in enumerate(trace.program[: 0 if finding.step is None else finding.step + 1])
        if step_name(step) == finding.op and trace.seen.inputs[at] == finding.inputs
    ]
    return max(alike, default=None)


def _counts(trace: Trace, forward: dict[int, str], backward: dict[int, str], compared: bool) -> Counts:
    counts = Counts(gradient_compared=compared)
    for at in sorted(forward):
        op = step_name(trace.program[at])
        layout = layout_class({key for tensor in trace.seen.inputs[at] for key in tensor.classes})
        count_call(counts.calls, op, layout, forward[at])
        if result := backward.get(at):
            count_call(counts.backward_calls, op, layout, result)
            if result == "right":
                count_call(counts.calls, op, layout, "with_gradient")
    return counts
