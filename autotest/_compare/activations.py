"""Judge one tensor whose layout has to be worked out anew: an output, or the gradient of an activation."""

import functools
import math
import re
from dataclasses import dataclass
from enum import Enum, auto

import torch

from autotest._compare.assembling.arrangements import Arrangement, Search, resembles
from autotest._compare.assembling.assemblies import stated_text
from autotest._compare.assembling.layouts import Stated
from autotest._compare.pairing import StepPair
from autotest._compare.rows import LEFT_OUT, Row, distinct
from autotest._compare.symptoms import (
    mean_of_means,
    missing_reduction,
    scaled,
    sums_of,
    symptom_of,
    worst_element,
)
from autotest._compare.thresholds import Expected
from autotest._oracle.tensors.closeness import identical
from autotest._recording.format import Observation, Phase, Status, TensorId
from autotest._recording.mesh import Axis, Role
from autotest.sbp import broadcast, partial_sum

_FAR = 1e4  # times the allowed error
_NEAR = 0.1  # of two factors
OTHER_ORDER = "it has the right values, but in another order"


class Demand(Enum):
    """How well a tensor has to match."""

    EXACT = auto()  # as it is: the user sees it, or has stated its layout
    ANY_ORDER = auto()  # the same, but the run's own step may have cut the batch in its own way
    INNER = auto()  # a sum or a factor may be still to come, and a misfit is only a suspicion


@dataclass(frozen=True)
class _Task:
    """One tensor to judge."""

    row: Row
    expected: Expected
    search: Search
    stated: Stated
    demand: Demand

    @property
    def is_strict(self) -> bool:
        return self.demand != Demand.INNER

    @property
    def is_gradient(self) -> bool:
        return self.row.phase == Phase.ACTIVATION_GRADIENT

    @functools.cached_property
    def exact(self) -> list[Arrangement]:
        return self.search.exact(self.expected.value.shape, self.stated)

    def wholes(self, arrangement: Arrangement) -> list[torch.Tensor]:
        return arrangement.wholes(self.search.pieces)

    def terms(self, arrangement: Arrangement, axes: list[Axis]) -> list[torch.Tensor]:
        """The wholes before they are added up along these axes."""
        return arrangement.assembly.but(axes, broadcast).wholes(arrangement.cells(self.search.pieces))

    def excess(self, arrangement: Arrangement, factor: float) -> float:
        return max(self.expected.excess(whole, factor) for whole in distinct(self.wholes(arrangement)))


class Activations:
    """Judges the activations of one step, in the order in which the plain model made them."""

    def __init__(self, pair: StepPair) -> None:
        self._pair = pair
        # The gradients of activations are a multiple of the plain ones: each rank has its own mean loss, a
        # pipeline divides at the end, and a loss may be scaled. The first that fits tells the factor.
        self.scale: float | None = None
        self.axes = pair.mesh.axes  # and that of the micro-batches, if it has seen any
        self._in_order: set[torch.Size] = set()  # the shapes of outputs that lay in the plain order
        self._reordered: set[str] = set()  # the modules whose outputs did not, in any layer
        self._has_diverged = False

    def judge(
        self,
        phase: Phase,
        tensor: TensorId,
        seen: Observation,
        calls: int,
        expected: Expected,
        demand: Demand,
    ) -> Row:
        """`calls` is the number of tensors that the reference has under this key."""
        pair, is_gradient = self._pair, phase == Phase.ACTIVATION_GRADIENT
        row = pair.row(phase, tensor, seen, "gradient" if is_gradient else "value")
        path = tensor.path.removeprefix("output") if is_gradient else tensor.path
        stated = {} if is_gradient or phase == Phase.LOSS or seen.is_whole else pair.layouts.of(*tensor.key)
        if any(sbp.dim >= max(expected.value.ndim, 1) for sbp in stated.values()):
            stated = {}
        search = Search(pair.mesh, seen.pieces, tensor.call, calls, pair.rows)
        task = _Task(row, expected, search, stated, Demand.EXACT if stated else demand)
        if phase != Phase.LOSS and pair.layouts.leaves_out(tensor.name, path):
            row.note = LEFT_OUT
        elif not seen.pieces and demand != Demand.INNER:
            row.fail("gradient" if is_gradient else "shape", "only the plain model has it")
        elif not seen.pieces:
            row.note = "the parallel model does not show it: its module was replaced, compiled or not run"
        elif found := self._match(task) or self._match_after_widening(task):
            self._accept(task, *found)
        elif task.exact:
            self._reject(task)
        else:
            self._misfit(task, seen.is_whole)
        if row.error is not None and not is_gradient:
            # A cache may be None in the prefill, and so has no dtype there.
            own = slice(tensor.call, None, calls) if pair.expected.generates else slice(None)
            row.check_dtype({rank: pieces[own] for rank, pieces in seen.pieces.items()}, expected)
        if phase == Phase.OUTPUT and row.status in (Status.RIGHT, Status.WRONG):
            self._has_diverged = row.status == Status.WRONG
        return row

    def _match_after_widening(self, task: _Task) -> tuple[Arrangement, float] | None:
        """A gradient that only places a fault is not worth the perturbed runs if it is far off."""
        if task.is_gradient and not task.is_strict:
            may_be_rounding = any(task.excess(option, self.scale or 1.0) < _FAR for option in task.exact)
        else:
            may_be_rounding = bool(task.exact)
        while may_be_rounding and self._pair.thresholds.widen():
            if found := self._match(task):
                return found
        return None

    def _match(self, task: _Task) -> tuple[Arrangement, float] | None:
        """The first arrangement in which it is right, and the multiple of the plain tensor that it is."""
        usual = self.scale if task.is_gradient else 1.0
        for option in task.exact:
            if usual and task.excess(option, usual) <= 1:
                return option, usual
        for option in task.exact if task.is_gradient else ():
            factor = task.expected.factor_of(task.wholes(option)[0])
            if factor > 0 and task.excess(option, factor) <= 1:
                # Among very few elements, any rounding error looks like a factor.
                is_near = math.isclose(factor, usual or 0, rel_tol=_NEAR)
                return self._match(task) if is_near and self._pair.thresholds.widen() else (option, factor)
        if task.is_gradient and not task.expected.size.norm:  # zero fits any factor, and tells none
            return next(((option, 1.0) for option in task.exact if task.excess(option, 1.0) <= 1), None)
        if task.demand == Demand.EXACT or self._has_diverged or not usual:
            return None
        if self._pair.expected.generates and _has_a_right_replica(task):
            return None  # its rows are so few that those of a wrong replica would pass for padding
        value = task.expected.value * usual if task.is_gradient else task.expected.value
        others = task.search.reordered(value, 2 * task.expected.allowed.peak * usual)
        return next(((option, usual) for option in others if task.excess(option, usual) <= 1), None)

    def _accept(self, task: _Task, arrangement: Arrangement, factor: float) -> None:
        row, assembly, expected = task.row, arrangement.assembly, task.expected
        replicas = [whole if factor == 1 else whole.double() / factor for whole in task.wholes(arrangement)]
        row.measure(replicas, expected, arrangement)
        row.status, row.assembled = Status.RIGHT, None if task.is_gradient else replicas[0]
        if task.is_gradient and self.scale is None and expected.size.norm:
            self.scale = factor
            self.axes += tuple(axis for axis in assembly.grid.axes if axis.role == Role.MICRO)
        # A batch's mean and a count of tokens wait for a sum by nature, and a stated sum is vouched for.
        pending = [axis for axis in assembly.along("partial") if axis.name not in task.stated]
        waits = [axis for axis in pending if not axis.splits_batch or row.phase == Phase.RETURNED]
        summed = [axis for axis in assembly.along("partial") if assembly.on(axis) == partial_sum]
        row.terms = math.prod(axis.size for axis in summed if axis.splits_batch)
        doubtful = Status.WRONG if task.is_strict else Status.PENDING
        if waits and (task.is_strict or not expected.is_count):
            row.status, row.symptom = doubtful, missing_reduction(assembly)
            first, *others = terms = task.terms(arrangement, waits)
            if factor == 1 and all(identical(first, other) for other in others):  # rather a wrong scale
                self._explain(row, terms, expected)
        elif self.scale and task.is_gradient and expected.size.norm and not math.isclose(factor, self.scale):
            row.status, row.symptom = doubtful, scaled(factor / self.scale, assembly.grid.axes)
        elif task.is_strict and not task.is_gradient:
            for axis in (axis for axis in summed if axis in pending):
                if self._pair.is_a_fraction(row, expected, axis, terms := task.terms(arrangement, [axis])):
                    row.measure(terms, expected, assembly.but([axis], broadcast))
                    row.status = Status.WRONG
                    self._explain(row, terms, expected)
            if row.status == Status.RIGHT and arrangement.order is not None:
                row.status, row.note = Status.PENDING, OTHER_ORDER
        elif row.phase == Phase.OUTPUT:
            self._note_order(row, arrangement, expected.value.shape)

    def _explain(self, row: Row, terms: list[torch.Tensor], expected: Expected) -> None:
        row.note, row.symptom = worst_element(terms, expected), symptom_of(terms, (), expected, self.axes)

    def _note_order(self, row: Row, arrangement: Arrangement, shape: torch.Size) -> None:
        """Another order may be the fault where such tensors have been in the plain order so far."""
        kind = re.sub(r"\d+", "*", row.name)
        if not arrangement.is_reordered:
            self._in_order.add(shape)
        elif kind not in self._reordered and (shape in self._in_order or _is_replicated(arrangement)):
            row.status, row.note = Status.PENDING, OTHER_ORDER
        else:
            self._reordered.add(kind)

    def _reject(self, task: _Task) -> None:
        row, expected, pieces = task.row, task.expected, task.search.pieces
        scale = self.scale if self.scale and task.is_gradient else 1.0

        def is_plain(option: Arrangement) -> bool:
            """A sum that happens to come nearer explains nothing."""
            return all(
                axis.name in task.stated or (axis.splits_batch and not expected.value.ndim)
                for axis in option.assembly.along("partial")
            )

        def distance(option: Arrangement) -> float:
            return task.excess(option, scale)

        nearest = min(list(filter(is_plain, task.exact)) or task.exact, key=distance)
        cells = [cell if scale == 1 else cell.double() / scale for cell in nearest.cells(pieces)]
        assembly, replicas = nearest.assembly, nearest.assembly.wholes(cells)
        row.measure(replicas, expected, nearest)
        row.condemn(replicas, expected, assembly.holders)
        row.note = worst_element(replicas, expected)
        row.symptom = symptom_of(replicas, sums_of(assembly, cells), expected, assembly.grid.axes)
        is_of_loss = expected.value.numel() == 1 or (task.is_gradient and not self.scale)
        if is_of_loss and (cause := mean_of_means(assembly, cells, expected, self._pair.batch)):
            row.symptom = cause
            return
        if not task.is_strict and not task.is_gradient and row.kind == "value":
            row.assembled = task.wholes(min(task.exact, key=distance))[0]
        is_certain = _is_replicated(nearest) and (
            len(row.ranks) < len(pieces) or all(identical(replica, replicas[0]) for replica in replicas)
        )
        if not (task.is_strict or is_certain or all(resembles(whole, expected.value) for whole in replicas)):
            row.status, row.assembled = Status.SUSPECT, None

    @staticmethod
    def _misfit(task: _Task, is_whole: bool) -> None:
        row, shape = task.row, tuple(task.expected.value.shape)
        shapes = ", ".join(
            " + ".join(str(tuple(piece.shape)) for piece in own[:8]) for own in task.search.pieces.values()
        )
        how = f"as {stated_text(task.stated)}" if task.stated else "in any layout"
        row.note = f"the ranks' shapes {shapes} do not make {shape} {how}"
        if task.is_strict or (is_whole and row.phase == Phase.OUTPUT):
            row.status, row.kind = Status.WRONG if task.is_strict else Status.SUSPECT, "shape"


def _has_a_right_replica(task: _Task) -> bool:
    replicas = (whole for option in task.exact if _is_replicated(option) for whole in task.wholes(option))
    return any(task.expected.excess(whole) <= 1 for whole in replicas)


def _is_replicated(arrangement: Arrangement) -> bool:
    assembly = arrangement.assembly
    return assembly.grid.is_full and not assembly.along("split") and not assembly.along("partial")
