"""Among the rows of one stage, find the one where the fault began.

A row that is only pending or suspect is no finding by itself. It gets the blame when a wrong row follows
from it with nothing right in between.
"""

import math
from collections.abc import Sequence

from autotest._compare.rows import Row
from autotest._compare.symptoms import MissingReduction
from autotest._recording.capture.names import is_within
from autotest._recording.format import Flow, Status

_DOUBTFUL = (Status.PENDING, Status.SUSPECT)


def _open_end(rows: Sequence[Row]) -> list[Row]:
    """The rows at the end that are not right, up to the last that is."""
    compared = [row for row in rows if row.status != Status.UNCOMPARED]
    start = next((at + 1 for at in reversed(range(len(compared))) if compared[at].status == Status.RIGHT), 0)
    return compared[start:]


def first_wrong(rows: Sequence[Row]) -> Row | None:
    return next((row for row in rows if row.status in (Status.WRONG, Status.UNSEEN)), None)


def origin_in_forward(rows: Sequence[Row], wrong: Row, flow: Flow) -> Row:
    """`rows` are the outputs in forward order. `wrong` is one of them, or comes after all."""
    before = list(rows[: rows.index(wrong)] if wrong in rows else rows)
    by_tensor = {row.tensor: row for row in before}
    left = [row.tensor for row in (*_open_end(before), wrong)]
    reached = set(left)
    while left:
        for parent in flow.node(left.pop()).parents - reached:
            if parent in by_tensor and by_tensor[parent].status != Status.RIGHT:
                reached.add(parent)
                left.append(parent)
    return next((row for row in before if row.tensor in reached and row.status in _DOUBTFUL), wrong)


def ends_in_doubt(rows: Sequence[Row]) -> bool:
    """Whether the forward pass ended on an output that could not be matched."""
    return any(row.status == Status.SUSPECT for row in _open_end(rows)[-1:])


def first_wrong_weight(rows: Sequence[Row], early: Sequence[Row]) -> Row | None:
    """`early` has the gradients from before `before_step`, which may have spread one's error over all."""
    if (wrong := first_wrong(rows)) is None:
        return None
    errors = sorted(row.error or 0 for row in rows)
    still = {row.name: row.error or math.inf for row in rows if row.status == Status.WRONG}
    for row in early:
        # A term that `before_step` went on to reduce is no worse afterwards than the others.
        is_term = isinstance(row.symptom, MissingReduction)
        is_mended = is_term and still.get(row.name, 0) <= 2 * errors[len(errors) // 2]
        if row.status == Status.WRONG and row.name in still and not is_mended:
            return row
    return wrong


def origin_in_backward(rows: Sequence[Row], wrong: Row, flow: Flow) -> Row:
    """`rows` are the gradients of activations in backward order, and `wrong` is that of a weight or an input.

    If a module around the weight hands back a right gradient, what reached the weight was a term of a sum
    that the plan does complete. Then only the weight's own reduction is missing.
    """
    before = [row for row in rows if flow.node(row.tensor).time < flow.node(wrong.tensor).time]
    for row in rows[len(before) :]:
        is_handed_back = row.status == Status.RIGHT and row.tensor.path.startswith("input")
        if is_handed_back and is_within(wrong.name, row.name):
            return wrong
    culprit = wrong
    while chain := _open_end(before):
        culprit, tensor = chain[0], flow.node(chain[0].tensor).tensor
        # Of several modules that took this tensor, one may have handed back a wrong gradient earlier.
        takers = [row for row in before[: before.index(culprit)] if flow.node(row.tensor).tensor == tensor]
        first = next((row for row in takers if row.status not in (Status.RIGHT, Status.UNCOMPARED)), None)
        before = before[: before.index(first) + 1] if first else []
    return culprit
