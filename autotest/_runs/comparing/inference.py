"""Measure what a script without an optimizer gets from its models, call by call and sample by sample."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from autotest._recording.script.digests import is_wide, sketch
from autotest._recording.script.events import Call, Seen
from autotest._runs.comparing import samples
from autotest._runs.comparing.measures import EPSILON, Measure
from autotest._runs.comparing.rows import Row, What
from autotest._runs.comparing.samples import Sample
from autotest._runs.comparing.sides import Sides


@dataclass(eq=False)
class CallRow(Row):
    """Of one output of one call of a model."""

    module: str
    number: int  # among the calls of its rank in the run under test, from 1
    calls: tuple[set[int], set[int]]  # the `id`s of those that were compared, in the run and the reference


def _outputs(call: Call) -> dict[str, Seen]:
    """Where there are scores, what was chosen from them may rightly differ at a near tie."""
    found = {value.path: seen for value in call.layers[-1].outputs if (seen := value.seen) and seen.file}
    return {path: seen for path, seen in found.items() if seen.dtype in EPSILON} or found


def _calls(sides: Sides, of_leader: bool) -> dict[int, list[tuple[Call, list[Sample]]]]:
    """By rank. A call that goes on from another's result has that one's samples."""
    found = defaultdict(list)
    for rank, own in (sides.leader if of_leader else sides.follower).ranks.items():
        rows: list[Sample] = []
        for call in (call for call in own.calls if _outputs(call)):
            rows = samples.samples_in(samples.layer_with_data(call), rank, call.number, sides.store) or rows
            found[rank].append((call, rows))
    return found


def _pieces(sides: Sides, call: Call, path: str, rows: list[Sample]) -> torch.Tensor:
    tensor = sides.store.get(_outputs(call)[path].file or "")
    has_rows = rows and tensor.ndim and not len(tensor) % rows[0].rows
    return tensor.unflatten(0, (rows[0].rows, -1)) if has_rows else tensor[None, None]


def _measure(sides: Sides, theirs: list[torch.Tensor], ours: torch.Tensor) -> tuple[Measure, int] | None:
    """`theirs` has one sample's output on each rank that had it. With the position of the worst of those."""
    if ours.shape[-1] != theirs[0].shape[-1] and len({one.shape for one in theirs}) == 1:
        count = ours.shape[-1] // theirs[0].shape[-1]
        theirs = (
            [torch.cat(theirs[:count], -1)] if count > 1 else [sketch(one) for one in theirs if is_wide(one)]
        )
    if not theirs or any(one.shape != ours.shape for one in theirs):
        return None
    measures = [sides.measure(one, ours) for one in theirs]
    at = max(range(len(measures)), key=lambda at: measures[at].dd)
    if len(theirs) > 1 and ours.is_floating_point() and not torch.equal(theirs[0], theirs[1]):
        return min(
            (measures[at], at),
            (sides.measure(sum(theirs[1:], theirs[0]), ours), 0),
            key=lambda entry: entry[0].dd,
        )
    return measures[at], at


def call_rows(sides: Sides, what: What[CallRow]) -> Iterator[CallRow]:
    """The leader's call at the same place is looked at first, since a decoder sees one token many times."""
    theirs, precision = _calls(sides, True), samples.precision_of(sides.leader)
    everywhere = [entry for calls in theirs.values() for entry in calls]
    for rank, calls in _calls(sides, False).items():
        for number, (call, rows) in enumerate(calls):

            def is_namesake(other: Call, call: Call = call) -> bool:
                return other.layers[-1].name == call.layers[-1].name and bool(
                    _outputs(other).keys() & _outputs(call).keys()
                )

            beside = [
                own[number] for own in theirs.values() if number < len(own) and is_namesake(own[number][0])
            ]
            found = _counterparts(rows, beside, precision) or _counterparts(
                rows, [e for e in everywhere if is_namesake(e[0])], precision
            )
            for path in _outputs(call):
                if row := _row(sides, what, (rank, number, call, rows), path, found, beside):
                    yield row


def _counterparts(
    rows: list[Sample], calls: list[tuple[Call, list[Sample]]], precision: str
) -> list[list[tuple[Call, Sample]]]:
    """For each row, the first call on each rank that had it; nothing unless all rows have one."""
    owners = {id(sample): call for call, own in reversed(calls) for sample in own}
    pool, found = samples.Pool([sample for _, own in calls for sample in own], precision), []
    for sample in rows:
        by_rank: dict[int, Sample] = {}
        for one in sorted(pool.equal_to(sample), key=lambda one: one.row != sample.row):
            by_rank.setdefault(one.rank, one)
        found.append([(owners[id(one)], one) for _, one in sorted(by_rank.items())])
    return found if all(found) and not pool.was_padded else []


def _row(
    sides: Sides,
    what: What[CallRow],
    ours: tuple[int, int, Call, list[Sample]],
    path: str,
    found: list[list[tuple[Call, Sample]]],
    beside: list[tuple[Call, list[Sample]]],
) -> CallRow | None:
    rank, number, call, rows = ours
    own, loaded = _pieces(sides, call, path, rows), dict[int, torch.Tensor]()
    total, worst_error, worst_rank, worst_call = Measure(), 0.0, rank, call
    # Without a row for each sample, only the same batch gives the same.
    if not rows or len(own) != len(rows):
        whole_batches = [
            (other, Sample(theirs[0].rank if theirs else rank, other.number, 0, 1, {}))
            for other, theirs in beside
            if len(theirs) == len(rows) and (found or not rows)
        ]
        found = [whole_batches] if whole_batches else []
    for at, counterparts in enumerate(found):
        counterparts = [(other, sample) for other, sample in counterparts if path in _outputs(other)]
        for other, sample in counterparts:
            if id(other) not in loaded:
                loaded[id(other)] = _pieces(sides, other, path, [sample] if len(own) == len(rows) else [])
        if not counterparts or any(sample.row >= len(loaded[id(other)]) for other, sample in counterparts):
            return None
        outputs = [loaded[id(other)][sample.row] for other, sample in counterparts]
        if (measured := _measure(sides, outputs, own[at])) is None:
            return None
        measure, position = measured
        total += measure
        if not at or measure.dd > worst_error:
            worst_call, sample = counterparts[position]
            worst_error, worst_rank = measure.dd, sample.rank
    if not total.count:
        return None
    layer, where = call.layers[-1], f" on rank {rank}" if len(sides.follower.ranks) > 1 else ""
    leader_calls = {id(other) for counterparts in found for other, _ in counterparts}
    return CallRow(
        step=1,
        what=what,
        name=f"{layer.name or layer.kind}{path}, call {number + 1}{where}",
        measure=total,
        ranks=[sides.ordered(worst_rank, rank)[0]],
        floor=sides.floor * total.size if own.is_floating_point() else 0.0,
        module=layer.name,
        number=sides.ordered(worst_call, call)[0].number,
        calls=sides.ordered(leader_calls, {id(call)}),
    )
