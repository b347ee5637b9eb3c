"""Split a report's counts of calls into those of the forward and of the backward pass."""

from autotest._findings import CallCounts, count_call
from autotest._report.reading import Json

_FINDINGS = ("loud", "silent")


def is_in_backward(finding: Json) -> bool:
    """A report from before `in_backward` tells it only by the kind and the message."""
    older = finding["kind"] == "gradient" or finding["message"].startswith("in backward")
    return bool(finding.get("in_backward", older))


def counts_apart(test: Json) -> bool:
    """If not, the test's `calls` have a declined backward pass as an unsupported call."""
    return test.get("backward_calls") is not None


def forward_calls(test: Json) -> CallCounts:
    """`calls` has a finding of either pass. A call whose finding is in backward has a right forward."""
    counts: CallCounts = {}
    for op, row in (test.get("calls") or {}).items():
        for layout, cell in row.items():
            backward = (test.get("backward_calls") or {}).get(op, {}).get(layout, {})
            moved = {result: min(backward.get(result, 0), cell.get(result, 0)) for result in _FINDINGS}
            own = {result: times - moved.get(result, 0) for result, times in cell.items()}
            own["right"] = own.get("right", 0) + sum(moved.values())
            for result, times in own.items():
                if times and result != "with_gradient":
                    count_call(counts, op, layout, result, times)
    return counts


def backward_calls(test: Json) -> CallCounts:
    """An older report knows only the backward passes that were right."""
    if counts_apart(test):
        return test["backward_calls"]
    counts: CallCounts = {}
    for op, row in (test.get("calls") or {}).items():
        for layout, cell in row.items():
            if times := cell.get("with_gradient"):
                count_call(counts, op, layout, "right", times)
    return counts
