"""On rank 0: judge the outputs of the parallel model's modules, and the gradients of those activations."""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from autotest._models.arrangements import Arrangement, Search, resembles
from autotest._models.batches import rows_of
from autotest._models.errors import Expected
from autotest._models.layouts import Layouts, Stated
from autotest._models.mesh import Mesh, Role
from autotest._models.observations import ACTIVATION_GRADIENT, OUTPUT, Observation, Spot
from autotest._models.patterns import explanation, mean_of_means, pending_text, scaled_text, sums_of
from autotest._models.readings import stated_text
from autotest._models.rows import PENDING, RIGHT, SUSPECT, WRONG, Row
from autotest._oracle.closeness import identical
from autotest.sbp import broadcast

_FAR = 1e4  # times the allowed error


@dataclass(frozen=True)
class _Task:
    """One tensor to judge."""

    row: Row
    expected: Expected
    search: Search
    stated: Stated
    is_strict: bool  # it must match as it is: it is the loss, the model's output, or has a stated layout

    @functools.cached_property
    def exact(self) -> list[Arrangement]:
        return self.search.exact(self.expected.value.shape, self.stated)

    def wholes(self, arrangement: Arrangement) -> list[torch.Tensor]:
        return arrangement.wholes(self.search.pieces)

    def excess(self, arrangement: Arrangement, factor: float) -> float:
        return max(self.expected.excess(each, factor) for each in self.wholes(arrangement))


class Activations:
    """Judges the activations of one step, in the order in which the plain model made them."""

    def __init__(self, mesh: Mesh, layouts: Layouts, batch: Any, perturb: Callable[[], bool]) -> None:
        """`perturb` widens the thresholds by what rounding can do, and says whether it had not yet."""
        self.mesh, self.layouts, self.batch, self.perturb = mesh, layouts, batch, perturb
        # The gradients of activations are a multiple of the plain ones: each rank has its own mean loss, a
        # pipeline divides at the end, and a loss may be scaled. The first that fits tells the factor.
        self.scale: float | None = None
        self._in_order: set[torch.Size] = set()  # the shapes of outputs that lay in the plain order
        self._reordered: set[str] = set()  # the modules whose outputs did not, in any layer
        self._has_diverged = False
        self.axes = mesh.axes  # and that of the micro-batches, if it has seen any

    def judge(self, seen: Observation, spot: Spot, calls: int, expected: Expected, is_strict: bool) -> Row:
        row = Row(spot, seen.phase, seen.step, sorted(seen.pieces) or list(range(self.mesh.size)))
        is_gradient = seen.phase == ACTIVATION_GRADIENT
        row.kind = "gradient" if is_gradient else "value"
        path = spot.path.removeprefix("output") if is_gradient else spot.path
        stated = self.layouts.of(*spot.key) if seen.phase == OUTPUT and not seen.is_whole else {}
        stated = stated if all(each.dim < max(expected.value.ndim, 1) for each in stated.values()) else {}
        search = Search(self.mesh, seen.pieces, spot.call, calls, rows_of(self.batch))
        task = _Task(row, expected, search, stated, is_strict or bool(stated))
        if seen.phase in (OUTPUT, ACTIVATION_GRADIENT) and self.layouts.leaves_out(spot.name, path):
            row.note = "layouts leaves it out"
        elif not seen.pieces:
            row.note = "the parallel model does not show it: its module was replaced, compiled or not run"
            row.status, row.kind = (WRONG, "shape") if is_strict else (row.status, row.kind)
        elif found := self._match(task) or (
            self._may_be_rounding(task) and self.perturb() and self._match(task)
        ):
            self._accept(task, *found)
        elif task.exact:
            self._reject(task)
        else:
            self._misfit(task, seen.is_whole)
        if row.error is not None and not is_gradient:
            row.check_dtype(seen.pieces, expected)
        self._has_diverged |= row.status == WRONG and not is_gradient
        return row

    def _may_be_rounding(self, task: _Task) -> bool:
        """A gradient that only places a fault is not worth the perturbed runs if it is far off."""
        if task.is_strict or task.row.phase != ACTIVATION_GRADIENT:
            return bool(task.exact)
        return any(task.excess(each, self.scale or 1.0) < _FAR for each in task.exact)

    def _match(self, task: _Task) -> tuple[Arrangement, float] | None:
        """The first arrangement in which it is right, and the multiple of the plain tensor that it is."""
        is_gradient = task.row.phase == ACTIVATION_GRADIENT
        usual = self.scale if is_gradient else 1.0
        for each in task.exact:
            if usual and task.excess(each, usual) <= 1:
                return each, usual
        for each in task.exact if is_gradient else ():
            factor = task.expected.factor_of(task.wholes(each)[0])
            if factor > 0 and task.excess(each, factor) <= 1:
                return each, factor
        if task.is_strict or self._has_diverged or not usual:
            return None
        tolerance = 2 * task.expected.allowed.peak * usual
        others = task.search.reordered(
            task.expected.value * usual if is_gradient else task.expected.value, tolerance
        )
        return next(((each, usual) for each in others if task.excess(each, usual) <= 1), None)

    def _accept(self, task: _Task, arrangement: Arrangement, factor: float) -> None:
        row, reading, value = task.row, arrangement.reading, task.expected.value
        replicas = [each if factor == 1 else each.double() / factor for each in task.wholes(arrangement)]
        row.measure(replicas, task.expected, arrangement)
        row.status, row.accepted = RIGHT, replicas[0] if row.phase == OUTPUT else None
        if row.phase == ACTIVATION_GRADIENT and self.scale is None and task.expected.size.norm:
            self.scale = factor
            self.axes += tuple(axis for axis in reading.grid.axes if axis.role == Role.MICRO)
        # A batch's mean and a count of tokens wait for a sum by nature, and a stated sum is vouched for.
        waits = [
            each for each in reading.along("partial") if not (each.splits_batch or each.name in task.stated)
        ]
        if waits and (task.is_strict or not task.expected.is_count):
            row.status, row.note = WRONG if task.is_strict else PENDING, pending_text(reading)
            first, *others = terms = reading.but(waits, broadcast).wholes(
                arrangement.cells(task.search.pieces)
            )
            if factor == 1 and all(identical(first, each) for each in others):  # rather a wrong scale
                row.note = explanation(terms, (), task.expected, self.mesh.axes)[0]
        elif self.scale and row.phase == ACTIVATION_GRADIENT and not math.isclose(factor, self.scale):
            row.status = WRONG if task.is_strict else PENDING
            row.note = scaled_text(factor / self.scale, reading.grid.axes)
        elif row.phase == OUTPUT:
            self._note_order(row, arrangement, value.shape)

    def _note_order(self, row: Row, arrangement: Arrangement, shape: torch.Size) -> None:
        """Another order may be the fault where such tensors have been in the plain order so far."""
        kind = re.sub(r"\d+", "*", row.name)
        if not arrangement.is_reordered:
            self._in_order.add(shape)
        elif kind not in self._reordered and (shape in self._in_order or _is_replicated(arrangement)):
            row.status, row.note = PENDING, "it has the right values, but in another order"
        else:
            self._reordered.add(kind)

    def _reject(self, task: _Task) -> None:
        row, expected, pieces = task.row, task.expected, task.search.pieces
        scale = self.scale if self.scale and row.phase == ACTIVATION_GRADIENT else 1.0
        # A sum that happens to come nearer explains nothing.
        is_scalar = not expected.value.ndim
        plain = [
            each
            for each in task.exact
            if all(
                axis.name in task.stated or (is_scalar and axis.splits_batch)
                for axis in each.reading.along("partial")
            )
        ]
        nearest = min(plain or task.exact, key=lambda each: task.excess(each, scale))
        cells = [each if scale == 1 else each.double() / scale for each in nearest.cells(pieces)]
        reading, replicas = nearest.reading, nearest.reading.wholes(cells)
        row.measure(replicas, expected, nearest)
        row.condemn(replicas, expected, reading.holders)
        row.note = explanation(replicas, sums_of(reading, cells), expected, reading.grid.axes)[0]
        is_first_gradient = row.phase == ACTIVATION_GRADIENT and not self.scale
        if (expected.value.numel() == 1 or is_first_gradient) and (
            cause := mean_of_means(reading, cells, expected, self.batch)
        ):
            row.note, row.blames_loss = f"{row.note.splitlines()[0]}\n{cause}", True
            return
        is_certain = _is_replicated(nearest) and (
            len(row.ranks) < len(pieces) or all(identical(each, replicas[0]) for each in replicas)
        )
        if not (task.is_strict or is_certain or all(resembles(each, expected.value) for each in replicas)):
            row.status = SUSPECT

    @staticmethod
    def _misfit(task: _Task, is_whole: bool) -> None:
        row, shape = task.row, tuple(task.expected.value.shape)
        shapes = ", ".join(
            " + ".join(str(tuple(each.shape)) for each in own[:8]) for own in task.search.pieces.values()
        )
        how = f"as {stated_text(task.stated)}" if task.stated else "in any layout"
        row.note = f"the ranks' shapes {shapes} do not make {shape} {how}"
        if task.is_strict or (is_whole and row.phase == OUTPUT):
            row.status, row.kind = WRONG if task.is_strict else SUSPECT, "shape"


def _is_replicated(arrangement: Arrangement) -> bool:
    reading = arrangement.reading
    return reading.grid.is_full and not reading.along("split") and not reading.along("partial")
