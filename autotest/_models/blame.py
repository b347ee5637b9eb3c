"""Among the rows of one phase, find the one where the fault began.

A row that is only pending or suspect is no finding by itself. It gets the blame when a wrong row follows
from it with nothing right in between.
"""

import math
from collections.abc import Sequence

from autotest._models.names import is_within
from autotest._models.rows import PENDING, RIGHT, SUSPECT, UNCOMPARED, UNSEEN, WRONG, Row
from autotest._models.watching import Flow


def _open_end(rows: Sequence[Row]) -> list[Row]:
    """The rows at the end that are not right, up to the last that is."""
    compared = [row for row in rows if row.status != UNCOMPARED]
    start = next((at + 1 for at in reversed(range(len(compared))) if compared[at].status == RIGHT), 0)
    return compared[start:]


def first_certain(rows: Sequence[Row]) -> Row | None:
    return next((row for row in rows if row.status in (WRONG, UNSEEN)), None)


def origin_in_forward(rows: Sequence[Row], wrong: Row, flow: Flow) -> Row:
    """`rows` are the outputs in forward order. `wrong` is one of them, or comes after all."""
    before = list(rows[: rows.index(wrong)] if wrong in rows else rows)
    by_spot, chain = {row.spot: row for row in before}, _open_end(before)
    left = [row.spot for row in (*chain, wrong)]
    reached = set(left)
    while left:
        for parent in flow.parents.get(left.pop(), set()) - reached:
            if parent in by_spot and by_spot[parent].status != RIGHT:
                reached.add(parent)
                left.append(parent)
    return next((row for row in before if row.spot in reached and row.status in (PENDING, SUSPECT)), wrong)


def ends_in_doubt(rows: Sequence[Row]) -> bool:
    """Whether the forward pass ended on an output that could not be matched."""
    return any(row.status == SUSPECT for row in _open_end(rows)[-1:])


def first_wrong_weight(rows: Sequence[Row], early: Sequence[Row] = ()) -> Row | None:
    """`early` has the gradients from before `before_step`, which may have spread one's error over all."""
    if (wrong := first_certain(rows)) is None:
        return None
    errors = sorted(row.error or 0 for row in rows)
    still = {row.name: row.error or math.inf for row in rows if row.status == WRONG}
    for row in early:
        # A term that `before_step` went on to reduce is no worse afterwards than the others.
        mended = row.lacks_reduction and still.get(row.name, 0) <= 2 * errors[len(errors) // 2]
        if row.status == WRONG and row.name in still and not mended:
            return row
    return wrong


def origin_in_backward(rows: Sequence[Row], wrong: Row, time: float, flow: Flow) -> Row:
    """`rows` are the gradients of activations in backward order, and `wrong` a weight's, finished at `time`.

    If a module around the weight hands back a right gradient, what reached the weight was a term of a sum
    that the plan does complete. Then only the weight's own reduction is missing.
    """
    before = [row for row in rows if flow.time_of(row.spot) < time]
    for row in rows[len(before) :]:
        if row.status == RIGHT and row.spot.path.startswith("input") and is_within(wrong.name, row.name):
            return wrong
    culprit = wrong
    while chain := _open_end(before):
        culprit, tensor = chain[0], flow.tensors.get(chain[0].spot)
        # Of several modules that took this tensor, one may have handed back a wrong gradient earlier.
        takers = [row for row in before[: before.index(culprit)] if flow.tensors.get(row.spot) == tensor]
        first = next((row for row in takers if row.status not in (RIGHT, UNCOMPARED)), None)
        before = before[: before.index(first) + 1] if first else []
    return culprit
