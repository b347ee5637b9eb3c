"""Judge the tensors that lie as a weight does: parameters, buffers, gradients and an optimizer's state."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from autotest import sbp as sbps
from autotest._compare.assembling.assemblies import Assembly, assemblies, stated_text
from autotest._compare.assembling.layouts import Stated
from autotest._compare.pairing import StepPair
from autotest._compare.rows import LEFT_OUT, Row
from autotest._compare.symptoms import MissingReduction, Sums, sums_of, symptom_of, worst_element
from autotest._compare.thresholds import Expected, error_between
from autotest._core.findings import name_ranks
from autotest._oracle.tensors.closeness import epsilon
from autotest._recording.format import Observation, Phase, Size, Status, TensorId, sample_of
from autotest._recording.mesh import Axis, Mesh

NOT_FOUND = "no rank was found to hold it"
_LEAST_ROOM, _MOST_DEVIATIONS = 0.05, 5  # for the share of a small update that a weight has taken
_GRADIENTS = (Phase.GRADIENT, Phase.EARLY_GRADIENT)
_BUFFERS = (Phase.BUFFER, Phase.LATE_BUFFER)


@dataclass
class _Joined:
    """A weight, put together from the ranks' pieces."""

    replicas: list[torch.Tensor]
    holders: Callable[[int], set[int]]  # of each replica
    sums: Sums
    layout: str
    missing: int = 0
    terms: int = 1  # see `Row`


def _by_assembly(assembly: Assembly, seen: Observation) -> _Joined:
    cells = [seen.pieces[rank][0] for rank, _ in assembly.grid.cells]
    terms = math.prod(axis.size for axis in assembly.along("partial") if axis.splits_batch)
    return _Joined(
        assembly.wholes(cells), assembly.holders, sums_of(assembly, cells), str(assembly), 0, terms
    )


def _by_positions(seen: Observation, expected: Expected) -> _Joined:
    """The n-th replica has each element from the n-th piece that holds it, or else from the last."""
    value, dtype = expected.value, next(iter(seen.pieces.values()))[0].dtype
    counts = torch.zeros(value.numel(), dtype=torch.int16)
    replicas, holders = [value.flatten().to(dtype, copy=True)], [set[int]()]
    total = torch.zeros(value.numel(), dtype=value.dtype)
    for rank, pieces in seen.pieces.items():
        for piece, positions in zip(pieces, seen.positions[rank], strict=True):
            turns = counts[positions]
            if int(turns.max()) == len(replicas):
                replicas, holders = [*replicas, replicas[-1].clone()], [*holders, set()]
            for number, replica in enumerate(replicas):
                replica[positions[turns <= number]] = piece[turns <= number].to(dtype)
                holders[number] |= {rank} if (turns == number).any() else set()
            counts[positions] += 1
            total[positions] += piece

    def sums() -> Iterator[tuple[MissingReduction, list[torch.Tensor]]]:
        for reduction, whole in (("sum", total), ("mean", total / counts.clamp(min=1))):
            yield MissingReduction(reduction, []), [whole.view(value.shape)]

    layout = f"element by element, on {name_ranks(sorted(seen.pieces))}"
    wholes = [replica.view(value.shape) for replica in replicas]
    return _Joined(wholes, holders.__getitem__, sums(), layout, int((counts == 0).sum()))


def _fitting(mesh: Mesh, seen: Observation, expected: Expected, stated: Stated, sums: bool) -> list[Assembly]:
    grid = mesh.grid(seen.pieces)
    cells = [seen.pieces[rank][0] for rank, _ in grid.cells]
    return assemblies(grid, cells, expected.value.shape, stated, sums=sums and cells[0].is_floating_point())


class Weights:
    """Works out how each weight lies at the start of the run, and holds it to that in every later phase."""

    def __init__(self, mesh: Mesh) -> None:
        self.axes: Sequence[Axis] = mesh.axes  # whose sizes may explain a wrong factor
        self._homes: dict[str, Assembly] = {}

    def rows(self, pair: StepPair, phase: Phase) -> list[Row]:
        """Of a tied weight, a name that no rank has gets no row."""
        rows = [
            self.judge(pair, phase, tensor, pair.seen(phase, key), expected)
            for key, calls in pair.due(phase)
            for tensor, expected in calls.items()
        ]
        shown = {row.name for row in rows if pair.seen(phase, row.tensor.key).pieces}
        rows = [row for row in rows if row.name in shown or not shown & pair.reference.names_of(row.name)]
        for key, seen in pair.unexpected(phase).items():
            if not pair.layouts.leaves_out(key[0]) and (note := _why_unexpected(phase, key[1], seen)):
                ranks = sorted(rank for rank, own in seen.pieces.items() if any(map(torch.any, own)))
                row = pair.row(phase, TensorId(key[0]), seen)
                row.ranks = ranks or row.ranks
                rows.append(row.fail("gradient" if phase in _GRADIENTS else "value", note))
        return rows

    def judge(
        self, pair: StepPair, phase: Phase, tensor: TensorId, seen: Observation, expected: Expected
    ) -> Row:
        row = pair.row(phase, tensor, seen, "gradient" if phase in _GRADIENTS else "value")
        if seen.pieces and not pair.number:
            row.is_split = any(
                seen.stored.get(rank, 0) < expected.value.numel() for rank in range(pair.mesh.size)
            )
        if pair.layouts.leaves_out(row.name):
            row.note = LEFT_OUT
        elif seen.positions:
            self._compare(pair, row, seen, expected, [_by_positions(seen, expected)])
        elif not seen.pieces and phase in (*_BUFFERS, Phase.WRITTEN) and row.name in pair.expected.changed:
            row.fail("value", f"the plain model changes it, and {NOT_FOUND}")
        elif not seen.pieces:
            row.note = NOT_FOUND
        elif not pair.number:
            self._locate(pair, row, seen, expected)
        elif options := self._at_home(pair, row, seen, expected):
            self._compare(pair, row, seen, expected, options)
        elif row.name in self._homes or (phase in _BUFFERS and row.name in pair.expected.changed):
            how = f"as {self._homes[row.name]}" if row.name in self._homes else "in any layout"
            row.fail("gradient" if phase in _GRADIENTS else "shape", _misfit(seen, expected, how))
        else:
            row.note = NOT_FOUND
        return row

    def _at_home(self, pair: StepPair, row: Row, seen: Observation, expected: Expected) -> list[_Joined]:
        """The ways in which the pieces may be read. A buffer may have been empty or None at the start."""
        home = self._homes.get(row.name)
        if home is not None and row.phase in (*_GRADIENTS, Phase.OPTIMIZER):
            home = home.without_sums  # each term of a sum has the whole's gradient
        if home is not None and all(rank in seen.pieces for rank in home.grid.ranks):
            cells = [seen.pieces[rank][0] for rank, _ in home.grid.cells]
            stated = {axis.name: home.on(axis) for axis in home.grid.axes}
            if assemblies(home.grid, cells, expected.value.shape, stated):
                options = [home]
                if row.phase in _BUFFERS and expected.is_count:  # each rank counts its own batch's tokens
                    batch_axes = [axis for axis in home.along("broadcast") if axis.splits_batch]
                    terms = home.wholes(cells)
                    if not any(pair.is_a_fraction(row, expected, axis, terms) for axis in batch_axes):
                        options.append(home.but(batch_axes, sbps.partial_sum))
                return [_by_assembly(option, seen) for option in options]
        if row.phase == Phase.OPTIMIZER or (row.phase in _BUFFERS and row.name in pair.expected.changed):
            return [_by_assembly(option, seen) for option in _fitting(pair.mesh, seen, expected, {}, False)]
        return []

    def _locate(self, pair: StepPair, row: Row, seen: Observation, expected: Expected) -> None:
        stated = {} if seen.is_whole else pair.layouts.of(row.name)
        found = _fitting(pair.mesh, seen, expected, stated, sums=True)
        for assembly in found:
            joined = _by_assembly(assembly, seen)
            if max(map(expected.excess, joined.replicas)) <= 1:
                self._homes[row.name] = assembly
                self._compare(pair, row, seen, expected, [joined])
                return
        if not found:
            row.note = _misfit(seen, expected, f"as {stated_text(stated)}" if stated else "in any layout")
            if stated or seen.is_whole:
                row.fail("shape", row.note)
        elif not stated and _is_shuffled(_by_assembly(found[0], seen).replicas[0], expected):
            row.note = "the ranks hold the right elements, in an order that is no plain split"
        else:
            self._compare(pair, row, seen, expected, [_by_assembly(found[0], seen)])

    def _compare(
        self, pair: StepPair, row: Row, seen: Observation, expected: Expected, options: list[_Joined]
    ) -> None:
        """Unless one of the options is right, the first is the one that is wrong."""

        def right_option() -> _Joined | None:
            for option in options:
                row.measure(option.replicas, expected, option.layout)
                if row.excess <= 1:
                    return option
            return None

        joined = right_option()
        while joined is None and pair.thresholds.widen():
            joined = right_option()
        if joined is None:
            joined = options[0]
            row.measure(joined.replicas, expected, joined.layout)
            row.condemn(joined.replicas, expected, joined.holders)
            row.note = worst_element(joined.replicas, expected)
            row.symptom = symptom_of(joined.replicas, joined.sums, expected, self.axes)
        else:
            row.status, row.assembled, row.missing = Status.RIGHT, joined.replicas[0], joined.missing
            row.terms = joined.terms
        if row.status == Status.RIGHT and row.phase == Phase.PARAMETER and not row.missing:
            _check_small_update(pair, row, joined, expected)
        if row.missing:
            row.note = f"no rank was found to hold {row.missing} of its {expected.value.numel()} elements"
        row.check_dtype(seen.pieces, expected)
        row.kind = "gradient" if row.phase in _GRADIENTS else row.kind


def _check_small_update(pair: StepPair, row: Row, joined: _Joined, expected: Expected) -> None:
    """An update that is within each element's rounding still shows in the direction in which all have moved.

    An optimizer may round it in each op, or once, or so that it is right on average.
    """
    if (updates := pair.expected.tensors.get(Phase.UPDATE, {}).get(row.tensor.key)) is None:
        return
    precise, own = (update.double() for update in updates.pieces[0])
    if not (length := Size.of(precise).norm):
        return
    due, dtype = sample_of(expected.value).double(), expected.noise.dtype

    def share(update: torch.Tensor) -> float:
        return float((update * precise).sum()) / length**2

    room = _LEAST_ROOM + _MOST_DEVIATIONS * Size.of(due * precise).norm * epsilon(dtype) / 2 / length**2
    right = [1, share(own), 1 + share(due.to(dtype).double() - due)]
    low, high = min(right), max(right)
    shares = [1 + share(sample_of(replica).double() - due) for replica in joined.replicas]
    if odd := [number for number, taken in enumerate(shares) if not low - room <= taken <= high + room]:
        row.ranks = sorted(set().union(*map(joined.holders, odd))) or row.ranks
        kind = "value" if len(odd) == len(shares) else "replica"
        row.fail(kind, f"it has moved by {shares[odd[0]]:.2f} times the reference's update")


def _why_unexpected(phase: Phase, path: str, seen: Observation) -> str:
    """What is wrong with a tensor that only the parallel model has. A zero gradient is as good as none."""
    if phase == Phase.WRITTEN:
        return "only the parallel model writes to it in forward or backward"
    if phase not in _GRADIENTS or not any(piece.any() for own in seen.pieces.values() for piece in own):
        return ""
    why = "it holds no weight of the plain model" if path else "the plain model keeps it frozen"
    return f"the parallel model trains it, but {why}"


def _misfit(seen: Observation, expected: Expected, how: str) -> str:
    shapes = ", ".join(str(tuple(own[0].shape)) for own in seen.pieces.values())
    return f"the ranks' shapes {shapes} do not make {tuple(expected.value.shape)} {how}"


def _is_shuffled(whole: torch.Tensor, expected: Expected) -> bool:
    """Whether it has exactly the right elements in another order, as the shards of a fused QKV have."""
    if whole.is_complex():
        return False
    return not error_between(whole.flatten().sort().values, expected.value.flatten().sort().values).norm
