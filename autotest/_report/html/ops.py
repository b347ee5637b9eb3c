"""The page's matrix of ops by layouts."""

from autotest._core.findings import LAYOUT_KEYS, STRIPED, CallCounts, add_calls, count_call
from autotest._report.conclusion import BACKWARD_PASSES
from autotest._report.html.findings import is_of_op, result_of
from autotest._report.stored.reading import Json, classes_of

_FINDINGS = ("loud", "silent")


def without_layers_as_calls(test: Json) -> Json:
    """The report counts a model's finding as a call of the layer that it names, which is no op."""
    layers = {finding["op"] for finding in test["findings"] if finding["of_model"]}
    counts = {field: test[field] for field in ("calls", "backward_calls") if test[field]}
    return test | {
        field: {op: row for op, row in own.items() if op not in layers} for field, own in counts.items()
    }


def layout_columns(tests: list[Json]) -> list[str]:
    called = (name for test in tests for row in (test.get("calls") or {}).values() for name in row)
    found = (name for test in tests for finding in test["findings"] for name in classes_of(finding))
    has_stripes = any(STRIPED in layout for layout in (*called, *found))
    return [key for key in LAYOUT_KEYS if key != STRIPED or has_stripes]


def op_rows(tests: list[Json]) -> list[Json]:
    """The rows of the matrix, worst first."""
    forward: CallCounts = {}
    backward: CallCounts = {}
    for test in tests:
        add_calls(forward, _forward_calls(test))
        add_calls(backward, test["backward_calls"])
    # A zero marks a finding whose calls were not counted: shrinking led there, or the report has no counts.
    findings = [(test, finding) for test in tests for finding in test["findings"] if is_of_op(finding, test)]
    for test, finding in findings:
        counts = backward if not test.get("mixes_passes") and finding["in_backward"] else forward
        for layout in classes_of(finding):
            counts.setdefault(finding["op"], {}).setdefault(layout, {}).setdefault(result_of(finding), 0)

    def order(op: str) -> tuple[bool, bool, str, str]:
        results = {
            result
            for counts in (forward, backward)
            for cell in counts.get(op, {}).values()
            for result in cell
        }
        return "silent" not in results, results.isdisjoint(("silent", "loud")), op.lower(), op

    # A call of `backward` is counted in the backward passes of the ops that it runs through.
    blamed = {finding["op"] for _, finding in findings}
    ops = sorted({*forward, *backward} - (set(BACKWARD_PASSES) - blamed), key=order)
    refusals, apart = _refusals(tests), not any(test.get("mixes_passes") for test in tests)
    return [
        {"name": op, "cells": forward.get(op, {}), "backward": backward.get(op, {})}
        | {"why": list(refusals.get(op, ())), "counts_apart": apart}
        for op in ops
    ]


def _refusals(tests: list[Json]) -> dict[str, dict[str, None]]:
    """By op, the reasons that name it."""
    found: dict[str, dict[str, None]] = {}
    for why in (why for test in tests for why in test["unchecked_because"]):
        found.setdefault(why.partition(": ")[0].removesuffix(" in backward"), {})[why] = None
    return found


def _forward_calls(test: Json) -> CallCounts:
    """The counts of the forward pass alone. A call whose finding is in backward has a right forward."""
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
