"""Judge the outputs of one forward pass, with the draws and choices that it made."""

import math
from collections.abc import Iterator, Sequence

from autotest._compare.activations import Activations, Demand
from autotest._compare.pairing import StepPair
from autotest._compare.results import StepResults
from autotest._compare.rows import Row
from autotest._recording.format import Followed, Phase, Size, Status

_MOST_LEFT = 0.25  # of a difference that a later module has made up for


def output_rows(pair: StepPair, activations: Activations, results: StepResults) -> list[Row]:
    """In forward order, and then the arguments."""
    rows = []
    for key, calls in pair.due(Phase.OUTPUT):
        if key[0]:
            seen, count = pair.seen(Phase.OUTPUT, key), len(calls)
            rows += [
                activations.judge(Phase.OUTPUT, tensor, seen, count, expected, Demand.INNER)
                for tensor, expected in calls.items()
            ]
        else:
            rows += results.output(key, calls)
    timed = [(pair.expected.flow.node(row.tensor).time, row) for row in rows]
    for followed in pair.expected.followed:
        time = pair.expected.flow.node(followed.tensor).time
        timed += [(time, row) for row in decision_rows(pair, activations, followed)]
    rows = [row for _, row in sorted(timed, key=lambda entry: entry[0])]
    excuse_moved_work(pair, rows)
    return [*rows, *results.extra_outputs(), *results.arguments()]


def decision_rows(pair: StepPair, activations: Activations, followed: Followed) -> Iterator[Row]:
    """A draw, a sample's probabilities, or the scores of a choice that went another way, as by rounding."""
    yield from _scores_row(pair, activations, followed)
    if followed.is_draw:
        row = Row(followed.tensor, Phase.DRAW, pair.number, followed.ranks, followed.status, followed.note)
        row.kind, row.layout = followed.kind, followed.layout
        yield row


def _scores_row(pair: StepPair, activations: Activations, followed: Followed) -> Iterator[Row]:
    tensor = followed.tensor
    if (expected := pair.calls_of(Phase.SCORES, tensor.key).get(tensor)) is None:
        return
    seen, scores = (
        pair.seen(Phase.SCORES, tensor.key),
        tensor._replace(path=f" (the scores for {tensor.path})"),
    )
    row = activations.judge(Phase.OUTPUT, scores, seen, followed.calls, expected, Demand.INNER)
    choices = "1 choice" if followed.flips == 1 else f"{followed.flips} choices"
    if followed.is_sample:
        if row.status != Status.RIGHT and not pair.layouts.leaves_out(tensor.name):
            row.fail(row.kind, f"{row.explanation}\nso it samples with other probabilities".lstrip())
    elif row.status in (Status.RIGHT, Status.PENDING):
        row.status, row.symptom = Status.RIGHT, None
        row.note = f"rounding flipped {choices}, which the plain model followed"
    elif not pair.layouts.leaves_out(tensor.name):
        row.fail(row.kind, f"{row.explanation}\nso {choices} went another way, as rounding cannot")
    row.assembled = None
    yield row


def excuse_moved_work(pair: StepPair, rows: Sequence[Row]) -> None:
    """A plan may move work out of a module, as Megatron leaves a layer's bias for its parent to add."""
    for index, row in enumerate(rows):
        if row.status != Status.WRONG:
            continue
        later = [
            other for other in rows[index:] if other.status == Status.RIGHT and other.assembled is not None
        ]
        if row.assembled is None or not later or not (maker := _made_up_in(pair, row, later)):
            return
        row.status, row.assembled = Status.PENDING, None
        row.note += f"\n{maker.name or pair.reference.title} makes up for that"


def _made_up_in(pair: StepPair, wrong: Row, later: Sequence[Row]) -> Row | None:
    """The first right output that depends on the wrong one, if that shows the difference to be undone.

    That it is right is not enough, since a small branch can vanish in the rounding of a residual sum. So the
    reference goes on from the wrong output. That must move this one visibly, in a way that the run has not.
    """
    assert wrong.assembled is not None
    carried_on = pair.thresholds.outputs_with(wrong.tensor, wrong.assembled)
    for row in later:
        expected = pair.calls_of(Phase.OUTPUT, row.tensor.key).get(row.tensor)
        moved = carried_on.get(row.tensor)
        if expected is None or moved is None or moved.shape != expected.value.shape or row.assembled is None:
            continue
        if not expected.value.is_floating_point():
            continue
        shift = (moved - expected.value).double().nan_to_num(0, 0, 0)
        if not (length := Size.of(shift).norm):
            continue
        # Rounding errors point anywhere, so among many elements a shift stands out that is smaller than they.
        if length < expected.allowed.norm * max(0.15, 3 / math.sqrt(shift.numel())):
            return None
        error = (row.assembled.double() - expected.value).nan_to_num(0, 0, 0)
        return row if abs(float((error * shift).sum())) < _MOST_LEFT * length**2 else None
    return None
