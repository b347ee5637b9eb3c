"""Measure weights, buffers, gradients, an optimizer's state and its update."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from autotest._recording.script.events import Held, Piece, Seen
from autotest._runs.comparing.measures import EPSILON, Measure, floor_of, is_half
from autotest._runs.comparing.rows import Row, What
from autotest._runs.comparing.sides import Sides
from autotest._runs.comparing.terms import versions_for
from autotest._runs.comparing.wholes import Aspect, Source, Version, assembled, cut, is_whole, local_shape
from autotest._runs.steps import Step

GRADIENT = Aspect("before", "gradient")
_TYPICAL = 0.1  # of the typical element of all gradients, below which a gradient counts as zero


@dataclass
class Pair:
    """One piece of the follower, and where it is in the leader."""

    rank: int
    held: Held
    source: Source


@dataclass(eq=False)
class WeightRow(Row):
    """Of a weight or a buffer, or of its gradient, state or update."""

    pairs: list[Pair]

    @property
    def leader_name(self) -> str:
        return self.pairs[0].source.units[0].piece.key


@dataclass(eq=False)
class ScaleRow(Row):
    """The part of the error of all gradients together that a wrong scale makes. Rounding has little of it."""

    whole: Measure  # with the rest of that error

    @property
    def as_noise(self) -> Measure:
        """One perturbed run may have none of it by chance, so a quarter of its whole error counts too."""
        return replace(self.measure, dd=max(self.measure.dd, self.whole.dd / 16))

    @property
    def scatter(self) -> float:
        return 1.0


def pairs_of(sides: Sides, phase: str) -> dict[str, list[Pair]]:
    """By key, in the model's order.

    A stage of a pipeline may hold unused copies of the other stages' weights.
    """
    found: dict[str, list[Pair]] = defaultdict(list)
    owns, number = sides.follower.ranks, sides.number
    trained = {(key, rank) for rank, own in owns.items() for key, held in own.before.items() if held.gradient}
    is_pipeline = len({own.is_early_stage for own in owns.values()}) > 1
    trained_keys = {key for key, _ in trained} if is_pipeline else set()
    for rank, own in sorted(owns.items(), key=lambda entry: (entry[1].stages, entry[0])):
        sources, helds = sides.pairing.matcher(number, rank, own.start).sources, getattr(own, phase)
        for key in own.start:
            if key in helds and key in sources and (key not in trained_keys or (key, rank) in trained):
                found[key].append(Pair(rank, helds[key], sources[key]))
    return found


def _own(sides: Sides, pair: Pair, seen: Seen | None) -> Version | None:
    return (
        Version([pair.rank], functools.partial(sides.store.get, seen.file), seen)
        if seen and seen.file
        else None
    )


def _sum_of_terms(sides: Sides, pair: Pair, pairs: list[Pair]) -> Version:
    """The follower's part of a gradient that DTensor will reduce only when the optimizer reads it."""
    terms = [
        (GRADIENT.piece(other.held), other.held.gradient)
        for other in pairs
        if other.rank in pair.held.piece.peers and other.held.gradient
    ]
    return Version([pair.rank], lambda: cut(assembled(terms, sides.store), GRADIENT.piece(pair.held)))


def _measure(sides: Sides, theirs: Version | None, ours: Version | None) -> Measure:
    """What is missing on one side counts as zeros."""
    if theirs and ours and theirs.seen and ours.seen and theirs.seen.digest == ours.seen.digest:
        norm = ours.seen.norm or 0
        return Measure(math.prod(ours.seen.shape), norm * norm if math.isfinite(norm) else 0)
    one, two = (version.load() if version else None for version in (theirs, ours))
    present = one if one is not None else two
    if present is None:
        return Measure()
    zeros = torch.zeros((), dtype=present.dtype).expand(present.shape)
    return sides.measure(zeros if one is None else one, zeros if two is None else two)


def _is_cut_alike(seen: Seen, piece: Piece, versions: list[Version | None], aspect: Aspect) -> bool:
    """A state may be factored, or sharded by its optimizer. It then compares only with one of its shape."""
    shapes = [version.seen.shape if version and version.seen else None for version in versions]
    if seen.shape != local_shape(piece):
        return all(shape == seen.shape for shape in shapes)
    counts = {math.prod(shape) for shape in shapes if shape is not None}
    return not aspect.what.startswith("state ") or counts <= {math.prod(seen.shape)}


def _row(
    sides: Sides, what: What[WeightRow], key: str, pairs: list[Pair], aspect: Aspect, missing_is_zero: bool
) -> WeightRow | None:
    """Of replicas the worst counts, and shards add up."""
    worst: dict[object, tuple[Measure, list[int]]] = {}
    measured: dict[object, Measure] = {}
    for pair in pairs:
        seen, piece = aspect.seen(pair.held), aspect.piece(pair.held)
        ours = _sum_of_terms(sides, pair, pairs) if seen and seen.is_term else _own(sides, pair, seen)
        versions: list[Version | None] = [
            *versions_for(pair.held, pair.rank, pair.source, sides.leader, aspect, sides.store)
        ]
        if piece.is_idle or any(held.piece.is_idle for _, held in pair.source.helds(sides.leader, aspect)):
            versions, ours = versions[:1], ours if not (pair.rank and is_whole(piece)) else None
        elif piece.is_broadcast or pair.source.units[0].piece.is_broadcast:
            versions, ours = versions[:1], ours if pair.rank == min(piece.peers, default=pair.rank) else None
        if (seen and not seen.file) or (not (ours and versions) and not missing_is_zero):
            continue
        if seen and not _is_cut_alike(seen, piece, versions, aspect):
            continue
        for theirs in versions or [None]:
            region = piece.box, piece.span
            identity = (
                region,
                seen and seen.digest,
                tuple(map(id, pair.source.units)),
                theirs and tuple(theirs.ranks),
            )
            measure = measured.get(identity) or measured.setdefault(identity, _measure(sides, theirs, ours))
            ranks = sides.ordered(
                theirs.ranks if theirs else [rank for _, rank in pair.source.units[0].places], [pair.rank]
            )[0]
            old, old_ranks = worst.get(region, (None, []))
            if old is None or measure.relative > 2 * old.relative:
                worst[region] = measure, ranks
            elif 2 * measure.relative >= old.relative:
                worst[region] = max(old, measure, key=lambda one: one.relative), [*old_ranks, *ranks]
    if not worst:
        return None
    total = sum((measure for measure, _ in worst.values()), Measure())
    ranks = sorted({rank for measure, own in worst.values() for rank in own if measure.dd or not total.dd})
    return WeightRow(sides.number, what, key, total, ranks, 0.0, pairs)


def _dtype(sides: Sides, row: WeightRow, aspect: Aspect) -> str:
    """That of the reference's tensor."""
    pair = row.pairs[0]
    helds = [pair.held] if sides.test_leads else [held for _, held in pair.source.helds(sides.leader, aspect)]
    return next((seen.dtype for held in helds if (seen := aspect.seen(held))), "float32")


def _stored_floor(dtype: str, size: float) -> float:
    """Two kernels may round the same result to neighbouring numbers."""
    return EPSILON.get(dtype, 0) * (0.5 if is_half(dtype) else 2) * size


def _is_snapshot(sides: Sides, pair: Pair) -> bool:
    """Whether it is an unused copy of the model that does not move with each step, as an average does."""
    key = pair.held.piece.key
    owns = [step.ranks[pair.rank] for step in sides.pairing.follower.steps if pair.rank in step.ranks]
    moves = [
        own.start[key].weight != own.end[key].weight for own in owns if key in own.start and key in own.end
    ]
    return pair.held.piece.is_idle and sum(moves) < max(2, len(moves) - 1)


def model_rows(sides: Sides, what: What[WeightRow], phase: str, of_buffers: bool) -> list[WeightRow]:
    aspect, rows = Aspect(phase, "weight"), []
    for key, pairs in pairs_of(sides, phase).items():
        if pairs[0].held.piece.is_buffer != of_buffers or _is_snapshot(sides, pairs[0]):
            continue
        if row := _row(sides, what, key, pairs, aspect, False):
            dtype, size = _dtype(sides, row, aspect), row.measure.size
            is_computed = of_buffers and dtype in EPSILON and phase == "end"
            row.floor = max(
                sides.floor * size if is_computed else 0,
                4 * _stored_floor(dtype, size) if not is_half(dtype) else _stored_floor(dtype, size),
            )
            rows.append(row)
    return rows


def gradient_rows(sides: Sides, what: What[WeightRow]) -> list[WeightRow]:
    """A weight that the follower keeps frozen has a gradient of zeros."""
    stepped, rows = pairs_of(sides, "before"), []
    for key, pairs in pairs_of(sides, "start").items():
        is_elsewhere = any(key in own.before for own in sides.follower.ranks.values())
        own = stepped.get(key) or ([] if is_elsewhere or pairs[0].held.piece.is_buffer else pairs)
        if (row := _row(sides, what, key, own, GRADIENT, True)) and row.measure.count:
            rows.append(row)
    total = sum((row.measure for row in rows), Measure())
    typical = math.sqrt(total.ee / (total.count or 1)) * _TYPICAL
    for row in rows:
        floor = max(sides.floor, floor_of(dtype) if (dtype := _dtype(sides, row, GRADIENT)) in EPSILON else 0)
        row.floor = floor * max(row.measure.size, typical * math.sqrt(row.measure.count))
    return rows


def _rescaling(step: Step, helds: list[tuple[int, Held]], moment: str) -> float | None:
    """How many times as large as at the step the gradient was at that moment. None if that is not known."""
    if moment == "unclipped_norm" and (
        factors := [own.clip_factor for own in step.ranks.values() if own.clip_factor]
    ):
        return 1 / factors[0]
    distinct = {
        (GRADIENT.piece(held).box, held.piece.span, held.gradient.digest): held
        for _, held in helds
        if held.gradient and held.gradient.norm
    }
    norms = [(getattr(held, moment), held.gradient.norm or 0) for held in distinct.values() if held.gradient]
    if not norms or any(earlier is None for earlier, _ in norms):
        return None
    return math.hypot(*(earlier for earlier, _ in norms)) / math.hypot(*(now for _, now in norms))


def _helds(sides: Sides, row: WeightRow) -> tuple[list[tuple[int, Held]], list[tuple[int, Held]]]:
    """The leader's and the follower's, each with its rank."""
    sources = {id(pair.source): pair.source for pair in row.pairs}.values()
    theirs = [entry for source in sources for entry in source.helds(sides.leader, GRADIENT)]
    return theirs, [(pair.rank, pair.held) for pair in row.pairs]


def _is_clipped_unevenly(sides: Sides, row: WeightRow, moment: str) -> bool:
    for step, helds in zip((sides.leader, sides.follower), _helds(sides, row), strict=True):
        ratios = [ratio for entry in helds if (ratio := _rescaling(step, [entry], moment))]
        if ratios and max(ratios) > min(ratios) * (1 + sides.floor):
            return True
    return False


def rescalings(sides: Sides, row: WeightRow, moment: str) -> tuple[float | None, float | None]:
    """Of the run under test and of the reference. `moment` is "backward_norm" or "unclipped_norm"."""
    theirs, ours = _helds(sides, row)
    return sides.ordered(_rescaling(sides.leader, theirs, moment), _rescaling(sides.follower, ours, moment))


def earlier_gradient_rows(
    sides: Sides, what: What[WeightRow], at_step: list[WeightRow], moment: str
) -> list[WeightRow]:
    """Clipping multiplies a gradient by one number, so the norms from before are enough to undo it.

    If each rank has used a number of its own, only those norms can be compared.
    """
    rows = []
    for row in at_step:
        actual, expected = (ratio or 1.0 for ratio in rescalings(sides, row, moment))
        measure = row.measure.times(actual / expected)
        if measure.ee and _is_clipped_unevenly(sides, row, moment):
            measure = Measure(measure.count, measure.ee).times(measure.swapped().size / measure.size)
        rows.append(replace(row, what=what, measure=measure, allowed=None))
    return rows


def norm_error(sides: Sides, rows: list[WeightRow]) -> float:
    """The share by which torch's float32 norm of the follower's gradients is off.

    On the CPU it grows with their size.
    """
    rounded = exact = 0.0
    for row in rows:
        if (seen := row.pairs[0].held.gradient) and seen.file and seen.norm:
            gradient = sides.store.get(seen.file)
            rounded = rounded + float(torch.linalg.vector_norm(gradient.float())) ** 2
            exact = exact + seen.norm**2
    return abs(math.sqrt(rounded / exact) - 1) if exact else 0.0


def scale_rows(sides: Sides, what: What[ScaleRow], rows: list[WeightRow]) -> list[ScaleRow]:
    total = sum((row.measure for row in rows), Measure())
    if not total.ee or not math.isfinite(total.dd):
        return []
    scaled = Measure(total.count, total.ee, total.de, total.de**2 / total.ee)
    ranks, floor = sorted(sides.test.ranks), sides.floor * total.size
    return [ScaleRow(sides.number, what, "all weights", scaled, ranks, floor, total)]


def state_names(sides: Sides) -> list[str]:
    """Those that both runs' optimizers have."""
    names = [
        dict.fromkeys(
            name for own in step.ranks.values() for held in own.after.values() for name in held.state
        )
        for step in (sides.reference, sides.test)
    ]
    return [name for name in names[0] if name in names[1]]


def state_rows(sides: Sides, what: What[WeightRow], phase: str, name: str) -> Iterator[WeightRow]:
    """Before its first step an optimizer has no state, which is as good as zeros."""
    aspect = Aspect(phase, f"state {name}")
    for key, pairs in pairs_of(sides, phase).items():
        pairs = [
            pair
            for pair in pairs
            if any(held.has_optimizer for _, held in pair.source.helds(sides.leader, aspect))
            and pair.held.has_optimizer
        ]
        owners = [pair for pair in pairs if name in pair.held.state] or pairs
        if (row := _row(sides, what, key, owners, aspect, True)) and row.measure.count:
            dtype = _dtype(sides, row, aspect)
            row.floor = (2 * floor_of(dtype) if dtype in EPSILON else 0) * row.measure.size
            yield row


def update_rows(sides: Sides, what: What[WeightRow]) -> Iterator[WeightRow]:
    """Both runs stepped from the same numbers. The error is given as a share of the update."""
    after, before = Aspect("after", "weight"), Aspect("before", "weight")
    for key, pairs in pairs_of(sides, "after").items():
        if not (row := _row(sides, what, key, pairs, after, False)):
            continue
        dtype, size = _dtype(sides, row, after), row.measure.size
        if row.measure.dd:
            changes = [change for pair in pairs for change in _changes(sides, pair, before, after)]
            row.measure = (
                max(changes, key=lambda change: change.dd, default=row.measure)
                if len({(p.held.piece.box, p.held.piece.span) for p in pairs}) == 1
                else sum(changes, Measure())
            )
        row.floor = _stored_floor(dtype, size) + floor_of("float32") * row.measure.size
        yield row


def _changes(sides: Sides, pair: Pair, before: Aspect, after: Aspect) -> Iterator[Measure]:
    piece, ours = pair.held.piece, _own(sides, pair, pair.held.weight)
    starts, ends = (pair.source.versions(sides.leader, aspect, piece) for aspect in (before, after))
    if ours and starts:
        start = starts[0].load().flatten().float()
        change = ours.load().flatten().float() - start
        for end in ends:
            yield sides.measure(end.load().flatten().float() - start, change)
