"""Judge a step that generates: its outputs, caches and tokens, in the order in which they came about."""

from collections.abc import Sequence

from autotest._compare.activations import Activations, Demand
from autotest._compare.outputs import decision_rows, excuse_moved_work
from autotest._compare.pairing import StepPair
from autotest._compare.results import StepResults
from autotest._compare.rows import Row
from autotest._recording.format import Node, Phase, Status, argument_id


def generation_rows(pair: StepPair, activations: Activations, results: StepResults) -> list[Row]:
    """A cache stands where its layer wrote it. What the step returns comes last."""
    flow, inner, outer = pair.expected.flow, [], []
    for key, calls in pair.due(Phase.OUTPUT):
        if key[0]:
            inner += [(tensor, len(calls), expected) for tensor, expected in calls.items()]
        else:
            outer += results.output(key, calls)
    rows = []
    for tensor, count, expected in sorted(inner, key=lambda entry: flow.node(entry[0]).time):
        node, seen = flow.node(tensor), pair.seen(Phase.OUTPUT, tensor.key)
        if node.writer is None or node.caller is None:  # else it only passes a cache on
            rows.append(activations.judge(Phase.OUTPUT, tensor, seen, count, expected, Demand.INNER))
    timed = [(flow.node(row.tensor), row) for row in (*rows, *outer)]
    timed += [(flow.node(argument_id(row.tensor)), row) for row in results.arguments()]
    for followed in pair.expected.followed:
        timed += [(flow.node(followed.tensor), row) for row in decision_rows(pair, activations, followed)]
    rows = [_placed(row, node) for node, row in sorted(timed, key=lambda entry: entry[0].time)]
    excuse_moved_work(pair, rows)
    return [*rows, *results.extra_outputs(), *results.generated()]


def _placed(row: Row, node: Node) -> Row:
    row.writer, row.decoding_step = node.writer, node.decoding_step
    return row


def parted_tokens(rows: Sequence[Row], wrong: Row | None) -> Row | None:
    """The sample in which replicas differ, if it is to blame for `wrong`, or if nothing shows it harmless.

    It is harmless where all ranks go on with the first one's token, as after a broadcast.
    """
    parted = [row for row in rows if row.phase == Phase.DRAW and row.status == Status.PENDING]
    if not parted:
        return None
    if wrong is None:
        step = parted[0].decoding_step or 0
        is_followed_up = any(row.phase == Phase.GENERATED or (row.decoding_step or 0) > step for row in rows)
        return None if is_followed_up else parted[0]
    if wrong.phase == Phase.GENERATED:
        return parted[0]
    return next((row for row in parted if (row.decoding_step or 0) + 1 == wrong.decoding_step), None)
