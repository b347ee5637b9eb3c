"""Measure the modules' outputs and their gradients.

The runs have their samples in other calls, on other ranks and with other padding. So each row of the run
under test, such as one token's vector, is held against the nearest row of the reference.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from autotest._recording.script.digests import is_wide, sketch
from autotest._recording.script.events import Call, Layer, Seen
from autotest._recording.script.store import Store
from autotest._runs.comparing.measures import EPSILON, Measure
from autotest._runs.comparing.rows import Row, What
from autotest._runs.comparing.sides import Sides
from autotest._runs.steps import RankStep, Step

_MOST_ROWS, _MOST_OFFERED, _AT_ONCE = 2048, 1 << 16, 256
Key = tuple[str, str]  # a module's name, and the path to one of its outputs
Calls = Callable[[int, RankStep], list[Call]]  # those of a rank that count


@dataclass
class Output:
    """One output of one call of a module, on one rank."""

    rank: int
    call: Call
    layer: Layer
    number: int
    seen: Seen
    gradient: Seen | None
    arrival: float  # of the gradient, as a share of its backward pass


@dataclass(eq=False)
class OutputRow(Row):
    """Of all calls of one module."""

    module: str
    actual: Sequence[Output]
    expected: Sequence[Output]


def training_calls(_: int, own: RankStep) -> list[Call]:
    numbers = {call.number for call in (*own.fed_calls(), *own.data_calls())}
    return [call for call in own.calls if call.number in numbers]


def outputs_of(step: Step, calls: Calls) -> dict[Key, list[Output]]:
    """In the order in which the modules returned. An early stage's whole output is not the model's."""
    found: dict[Key, list[Output]] = defaultdict(list)
    for rank, own in sorted(step.ranks.items(), key=lambda entry: (entry[1].stages, entry[0])):
        gradients = {
            value.number: (value.seen, at / len(backward.gradients) - max(own.stages, default=0))
            for backward in own.backwards
            for at, value in enumerate(backward.gradients)
        }
        with_loss = {number for backward in own.backwards if backward.loss for number in backward.calls}
        for call in calls(rank, own):
            is_early = own.is_early_stage or (
                len(own.stages) > 1 and with_loss and call.number not in with_loss
            )
            for layer in call.layers:
                is_stage = is_early and layer.name == call.layers[-1].name
                for value in layer.outputs if not is_stage else ():
                    seen, others = value.seen, found[layer.name, value.path]
                    is_twin = others and (others[-1].rank, others[-1].number) == (rank, value.number)
                    if (
                        seen
                        and seen.file
                        and seen.dtype in EPSILON
                        and len(seen.shape) > 1
                        and all(seen.shape)
                        and not is_twin
                    ):
                        others.append(
                            Output(
                                rank,
                                call,
                                layer,
                                value.number,
                                seen,
                                *gradients.get(value.number, (None, math.inf)),
                            )
                        )
    return {key: outputs for key, outputs in found.items() if outputs}


@dataclass
class Table:
    """The rows of all calls of one module."""

    values: torch.Tensor
    gradients: torch.Tensor | None
    calls: torch.Tensor  # which of `outputs` each row is from
    outputs: list[Output]
    width: int  # before any sketch
    is_sum: bool = False  # of the ranks' terms


def _tables(outputs: list[Output], store: Store, with_gradients: bool) -> Iterator[Table]:
    """As each rank has them; and for ranks that work on one sample together, as terms and as slices."""
    outputs = [one for one in outputs if not with_gradients or (one.gradient and one.gradient.file)]
    outputs = [
        one
        for one in outputs
        if one.seen.shape[-1] == outputs[0].seen.shape[-1] and one.seen.is_sketch == outputs[0].seen.is_sketch
    ]
    if not outputs:
        return

    def rows(seen: Seen | None) -> torch.Tensor:
        tensor = store.get((seen and seen.file) or "")
        return tensor.reshape(-1, tensor.shape[-1]).double()

    def table(
        groups: list[list[Output]],
        join: Callable[[list[torch.Tensor]], torch.Tensor],
        joins_values: bool,
        width: int,
    ) -> Table:
        values = [
            join([rows(one.seen) for one in group]) if joins_values else rows(group[0].seen)
            for group in groups
        ]
        gradients = (
            torch.cat([join([rows(one.gradient) for one in group]) for group in groups])
            if with_gradients
            else None
        )
        calls = torch.cat([torch.full((len(own),), number) for number, own in enumerate(values)])
        return Table(torch.cat(values), gradients, calls, [group[0] for group in groups], width)

    width = outputs[0].seen.shape[-1]
    yield table([[one] for one in outputs], lambda tensors: tensors[0], False, width)
    teams: dict[object, list[Output]] = defaultdict(list)
    turns: dict[int, int] = defaultdict(int)
    for one in outputs:
        teams[one.call.talks_with, turns[one.rank], one.seen.shape].append(one)
        turns[one.rank] += 1
    groups = list(teams.values())
    if len({len(group) for group in groups}) == 1 and len(groups[0]) > 1 and outputs[0].call.talks_with:
        summed = table(groups, lambda tensors: sum(tensors[1:], tensors[0]), not with_gradients, width)
        yield replace(summed, is_sum=True)
        if not outputs[0].seen.is_sketch:
            yield table(groups, lambda tensors: torch.cat(tensors, 1), True, width * len(groups[0]))


def _alike(table: Table, other: Table) -> Table:
    """Sketched, if the other is."""
    if table.values.shape[1] == other.values.shape[1] or not is_wide(table.values):
        return table
    gradients = None if table.gradients is None else sketch(table.gradients).double()
    return replace(table, values=sketch(table.values).double(), gradients=gradients)


def _features(table: Table) -> torch.Tensor:
    """Equal tokens have equal embeddings, which only their gradients tell apart."""
    values = table.values.nan_to_num(0, 0, 0)
    if table.gradients is None:
        return values
    scale = values.norm(dim=1).mean() * 0.1
    return torch.cat(
        [values, torch.nn.functional.normalize(table.gradients.nan_to_num(0, 0, 0), eps=1e-300) * scale], 1
    )


def _nearest(actual: Table, expected: Table) -> tuple[torch.Tensor, torch.Tensor]:
    """Some rows of `actual`, and for each the nearest of `expected`."""
    ours, theirs = _features(actual), _features(expected)
    if ours.shape == theirs.shape and ((ours - theirs).norm(dim=1) <= 1e-5 * theirs.norm(dim=1)).all():
        return torch.arange(len(ours)), torch.arange(len(ours))
    chosen = (
        torch.arange(len(ours))[:: len(ours) // _MOST_ROWS + 1]
        if len(theirs) <= _MOST_OFFERED
        else torch.arange(0)
    )
    return chosen, torch.cat([torch.cdist(part, theirs).argmin(1) for part in ours[chosen].split(_AT_ONCE)])


def _matches(
    sides: Sides, actual: list[Output], expected: list[Output], with_gradients: bool
) -> Iterator[tuple[Table, Table, torch.Tensor, torch.Tensor]]:
    offered = list(_tables(expected, sides.store, with_gradients))
    for ours in _tables(actual, sides.store, with_gradients):
        for theirs in (table for table in offered if table.width == ours.width):
            one, two = _alike(ours, theirs), _alike(theirs, ours)
            chosen, nearest = _nearest(one, two)
            if len(chosen):
                yield one, two, chosen, nearest


def _row(
    sides: Sides, what: str, key: Key, measure: Measure, actual: Sequence[Output], expected: Sequence[Output]
) -> OutputRow:
    module, path = key
    name, ranks = f"{module or expected[0].layer.kind}{path}", sorted({one.rank for one in actual})
    floor = sides.floor * measure.size
    return OutputRow(sides.number, What(what), name, measure, ranks, floor, module, actual, expected)


def _shared(sides: Sides, calls: tuple[Calls, Calls]) -> dict[Key, tuple[list[Output], list[Output]]]:
    """Stages that count their layers anew have names that mean other modules."""
    if sides.pairing.layout(sides.number).is_pipeline and any(
        matcher.is_renamed for matcher in sides.pairing.matchers
    ):
        return {}
    actual, expected = outputs_of(sides.test, calls[0]), outputs_of(sides.reference, calls[1])
    return {key: (actual[key], outputs) for key, outputs in expected.items() if key in actual}


def output_rows(
    sides: Sides,
    what: str,
    only_last: bool,
    is_padded: bool,
    calls: tuple[Calls, Calls] = (training_calls, training_calls),
) -> list[OutputRow]:
    """With `only_last`, those of the outermost modules.

    With other padding, only the better half of the rows count.
    """
    shared, rows = _shared(sides, calls), []
    depth = min((expected[0].layer.depth for _, expected in shared.values()), default=0)
    for key, (actual, expected) in shared.items():
        measures = []
        for one, two, chosen, nearest in (
            _matches(sides, actual, expected, False)
            if not only_last or expected[0].layer.depth == depth
            else ()
        ):
            ours, theirs = one.values[chosen], two.values[nearest]
            kept = (
                (ours - theirs).norm(dim=1).nan_to_num(0, 0, 0).argsort()[: len(ours) // 2 + 1]
                if is_padded
                else ...
            )
            measures.append(Measure.between(ours[kept], theirs[kept]))
            if measures[-1].relative <= sides.floor:
                break
        if measures:
            rows.append(
                _row(sides, what, key, min(measures, key=lambda measure: measure.relative), actual, expected)
            )
    return rows


@dataclass
class Weighting:
    """How the loss of the run under test weights its samples, against the reference's."""

    overall: float
    by_call: list[tuple[Output, float, int]]  # with the factor, and the number of rows that have a gradient
    per_call: Measure  # what is left when each call's factor is taken out
    per_row: Measure
    is_sum: bool  # each rank has a term of the gradient


@dataclass(eq=False)
class OutputGradientRow(OutputRow):
    weighting: Weighting


def _weighting(
    one: Table, two: Table, chosen: torch.Tensor, nearest: torch.Tensor
) -> tuple[Measure, Weighting]:
    assert one.gradients is not None and two.gradients is not None
    ours, theirs, calls = one.gradients[chosen], two.gradients[nearest], one.calls[chosen]
    is_live = ours.any(1)
    ours, theirs, calls = ours[is_live], theirs[is_live], calls[is_live]
    products, squares = (ours * theirs).sum(1), (theirs * theirs).sum(1)
    sums = [
        torch.zeros(len(one.outputs), dtype=torch.double).index_add_(0, calls, terms)
        for terms in (products, squares)
    ]
    factors, counts = sums[0] / sums[1], calls.bincount(minlength=len(one.outputs))

    def without(factor: torch.Tensor) -> Measure:
        return Measure.between(ours / factor.nan_to_num(1, 1, 1).where(factor != 0, 1)[:, None], theirs)

    by_call = [
        (output, float(factors[at]), int(counts[at])) for at, output in enumerate(one.outputs) if counts[at]
    ]
    whole = Measure.between(ours, theirs)
    return whole, Weighting(
        whole.factor, by_call, without(factors[calls]), without(products / squares), one.is_sum
    )


def _is_for_all_samples(output: Output, of_model: Output) -> bool:
    """As positions are, or a weight that a module computes. Its gradient is then a sum over the batch."""
    return (
        output.seen.shape[0] == 1 < of_model.seen.shape[0]
        or not output.layer.inputs
        or (".parametrizations." in f".{output.layer.name}")
    )


def gradient_rows(sides: Sides, what: str, only_first: bool) -> list[OutputGradientRow]:
    """In the order of the backward pass. The first is that of the model's output.

    Each rank's loss may rightly be scaled in its own way, so the first has each call's factor taken out, and
    the others the first's overall factor.
    """
    shared, rows, overall = _shared(sides, (training_calls, training_calls)), list[OutputGradientRow](), None
    arrivals = {
        key: (min(one.arrival for one in expected), expected[0].layer.depth)
        for key, (_, expected) in shared.items()
    }
    for key in sorted((key for key in shared if arrivals[key][0] < math.inf), key=arrivals.__getitem__):
        if rows and _is_for_all_samples(shared[key][1][0], rows[0].expected[0]):
            continue
        options = [_weighting(*match) for match in _matches(sides, *shared[key], True)]
        options = [option for option in options if option[0].ee and option[1].overall]
        if not options:
            continue
        if overall is None:
            _, weighting = min(options, key=lambda option: option[1].per_call.relative)
            overall, measure = weighting.overall, weighting.per_call
        else:
            measure, weighting = min(
                ((whole.times(1 / overall), own) for whole, own in options),
                key=lambda option: option[0].relative,
            )
        row = _row(sides, what, key, measure, *shared[key])
        rows.append(OutputGradientRow(**vars(row), weighting=weighting))
        if only_first:
            break
    return rows
