"""On rank 0: judge the parallel model's parameters, their gradients and its buffers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from autotest import sbp as sbps
from autotest._findings import name_ranks
from autotest._models.errors import Expected, error_between
from autotest._models.layouts import Layouts
from autotest._models.mesh import Axis, Mesh
from autotest._models.observations import BUFFER, EARLY_GRADIENT, GRADIENT, Observation, Spot
from autotest._models.patterns import Sums, explanation, sums_of, terms_text
from autotest._models.readings import Reading, readings, stated_text
from autotest._models.rows import RIGHT, WRONG, Row

NOT_FOUND = "no rank was found to hold it"


@dataclass
class Joined:
    """A weight, put together from the ranks' pieces."""

    replicas: list[torch.Tensor]
    holders: Callable[[int], set[int]]  # of each replica
    sums: Sums
    layout: str
    missing: int = 0


def _by_reading(reading: Reading, seen: Observation) -> Joined:
    cells = [seen.pieces[rank][0] for rank, _ in reading.grid.cells]
    return Joined(reading.wholes(cells), reading.holders, sums_of(reading, cells), str(reading))


def _by_positions(seen: Observation, expected: Expected) -> Joined:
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

    def sums() -> Iterator[tuple[str, list[torch.Tensor]]]:
        for how, whole in (("sum", total), ("mean", total / counts.clamp(min=1))):
            yield terms_text(how, "over the ranks that hold it"), [whole.view(value.shape)]

    layout = f"element by element, on {name_ranks(sorted(seen.pieces))}"
    wholes = [each.view(value.shape) for each in replicas]
    return Joined(wholes, holders.__getitem__, sums(), layout, int((counts == 0).sum()))


class Weights:
    """Works out how each weight lies as `parallelize` left it, and holds it to that in every later phase."""

    def __init__(self, mesh: Mesh, layouts: Layouts, perturb: Callable[[], bool]) -> None:
        """`perturb` widens the thresholds by what rounding can do, and says whether it had not yet."""
        self.mesh, self.layouts, self.perturb = mesh, layouts, perturb
        self.axes: Sequence[Axis] = mesh.axes  # whose sizes may explain a wrong factor
        self._homes: dict[str, Reading] = {}

    def judge(self, seen: Observation, expected: Expected) -> Row:
        name, is_gradient = seen.key[0], seen.phase in (GRADIENT, EARLY_GRADIENT)
        row = Row(Spot(name), seen.phase, seen.step, sorted(seen.pieces) or list(range(self.mesh.size)))
        row.kind = "gradient" if is_gradient else "value"
        if self.layouts.leaves_out(name):
            row.note = "layouts leaves it out"
        elif seen.positions:
            self._compare(row, seen, expected, [_by_positions(seen, expected)])
        elif not seen.pieces or (seen.step and name not in self._homes):
            row.note = NOT_FOUND
        elif seen.step:
            self._compare(row, seen, expected, self._at_home(row, seen, expected))
        else:
            self._locate(row, seen, expected)
        return row

    def _at_home(self, row: Row, seen: Observation, expected: Expected) -> list[Joined]:
        home, is_gradient = self._homes[row.name], row.kind == "gradient"
        home = home.without_sums if is_gradient else home  # each term of a sum has the whole's gradient
        cells = [seen.pieces[rank][0] for rank, _ in home.grid.cells if rank in seen.pieces]
        stated = {axis.name: home.on(axis) for axis in home.grid.axes}
        if len(cells) < len(home.grid.cells) or not readings(home.grid, cells, expected.value.shape, stated):
            row.status, row.kind = WRONG, row.kind if is_gradient else "shape"
            row.note = _misfit(seen, expected, f"as {home}")
            return []
        options = [home]
        if seen.phase == BUFFER and expected.is_count:  # each rank counts the tokens of its own batch
            options += [
                home.but([each for each in home.along("broadcast") if each.splits_batch], sbps.partial_sum)
            ]
        return [_by_reading(each, seen) for each in options]

    def _locate(self, row: Row, seen: Observation, expected: Expected) -> None:
        stated, grid = {} if seen.is_whole else self.layouts.of(row.name), self.mesh.grid(seen.pieces)
        cells = [seen.pieces[rank][0] for rank, _ in grid.cells]
        found = readings(grid, cells, expected.value.shape, stated, sums=cells[0].is_floating_point())
        for reading in found:
            joined = _by_reading(reading, seen)
            if max(map(expected.excess, joined.replicas)) <= 1:
                self._homes[row.name] = reading
                self._compare(row, seen, expected, [joined])
                return
        if not found:
            row.note = _misfit(seen, expected, f"as {stated_text(stated)}" if stated else "in any layout")
            row.status, row.kind = (WRONG, "shape") if stated or seen.is_whole else (row.status, row.kind)
        elif not stated and _is_shuffled((joined := _by_reading(found[0], seen)).replicas[0], expected):
            row.note = "the ranks hold the right elements, in an order that is no plain split"
        else:
            self._compare(row, seen, expected, [_by_reading(found[0], seen)])

    def _compare(self, row: Row, seen: Observation, expected: Expected, options: list[Joined]) -> None:
        """Unless one of the options is right, the first is the one that is wrong."""
        for joined in options:
            row.measure(joined.replicas, expected, joined.layout)
            if row.excess <= 1:
                row.status, row.accepted, row.missing = RIGHT, joined.replicas[0], joined.missing
                break
        else:
            if not options:
                return
            if self.perturb():
                self._compare(row, seen, expected, options)
                return
            joined = options[0]
            row.measure(joined.replicas, expected, joined.layout)
            row.condemn(joined.replicas, expected, joined.holders)
            row.note, row.lacks_reduction = explanation(joined.replicas, joined.sums, expected, self.axes)
        if row.missing:
            row.note = f"no rank was found to hold {row.missing} of its {expected.value.numel()} elements"
        row.check_dtype(seen.pieces, expected)
        row.kind = "gradient" if seen.phase in (GRADIENT, EARLY_GRADIENT) else row.kind

    def judge_unexpected(self, seen: Observation, is_frozen: bool) -> Row | None:
        """The gradient of a parameter that the plain model does not train. Only zeros are right."""
        ranks = sorted(rank for rank, own in seen.pieces.items() if any(each.any() for each in own))
        if not ranks or self.layouts.leaves_out(seen.key[0]):
            return None
        why = "the plain model keeps it frozen" if is_frozen else "it holds no weight of the plain model"
        note = f"the parallel model trains it, but {why}"
        return Row(Spot(seen.key[0]), seen.phase, seen.step, ranks, WRONG, note, "gradient")


def _misfit(seen: Observation, expected: Expected, how: str) -> str:
    shapes = ", ".join(str(tuple(own[0].shape)) for own in seen.pieces.values())
    return f"the ranks' shapes {shapes} do not make {tuple(expected.value.shape)} {how}"


def _is_shuffled(whole: torch.Tensor, expected: Expected) -> bool:
    """Whether it has exactly the right elements in another order, as the shards of a fused QKV have."""
    if whole.is_complex():
        return False
    return not error_between(whole.flatten().sort().values, expected.value.flatten().sort().values).norm
