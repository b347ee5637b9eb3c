"""Split a report's counts of calls into those of the forward and of the backward pass."""

from autotest._core.findings import CallCounts, count_call
from autotest._report.stored.reading import Json

_FINDINGS = ("loud", "silent")


def forward_calls(test: Json) -> CallCounts:
    """`calls` has a finding of either pass. A call whose finding is in backward has a right forward."""
    counts: CallCounts = {}
    for op, row in (test["calls"] or {}).items():
        for layout, cell in row.items():
            backward = test["backward_calls"].get(op, {}).get(layout, {})
            moved = {result: min(backward.get(result, 0), cell.get(result, 0)) for result in _FINDINGS}
            own = {result: times - moved.get(result, 0) for result, times in cell.items()}
            own["right"] = own.get("right", 0) + sum(moved.values())
            for result, times in own.items():
                if times and result != "with_gradient":
                    count_call(counts, op, layout, result, times)
    return counts
