"""On rank 0: judge each of the parallel model's tensors, and find the first that diverges."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from autotest import sbp as sbps
from autotest._models.errors import Expected, error_between
from autotest._models.layers import EARLY_GRADIENT, GRADIENT, LOSS, OUTPUT
from autotest._models.losses import Axis
from autotest._models.observations import Observation
from autotest._models.patterns import explanation, pending_text
from autotest._models.plain import Plain
from autotest._models.readings import Layouts, Reading, Stated, as_layout, reading_text, readings, wholes
from autotest._oracle.assembly import replica_groups
from autotest._program.replay import dtype_name, is_inexact

RIGHT, WRONG, PENDING, UNCOMPARED = "right", "wrong", "pending", "not compared"


@dataclass
class Row:
    """One tensor in the table of layers. Errors are 2-norms, relative to the reference's."""

    name: str
    what: str
    step: int
    status: str
    error: float | None = None
    allowed: float | None = None
    layout: str = ""
    note: str = ""
    kind: str = "value"  # of its finding
    ranks: list[int] = field(default_factory=list)
    excess: float = 0.0
    lacks_reduction: bool = False  # the ranks' tensors add up to the right one


class Comparison:
    """Judges observations against the plain model, which then goes on from those that are right."""

    def __init__(self, plain: Plain, axes: Sequence[Axis], layouts: Layouts) -> None:
        self.plain, self.axes, self.layouts = plain, axes, layouts
        self._homes: dict[str, Reading | None] = {}  # how each parameter and buffer lies

    def judge(self, seen: Observation) -> Row:
        part, name, ranks = seen.phase, seen.key[0], list(range(math.prod(axis.size for axis in self.axes)))
        row = Row(name, part + seen.key[1], seen.step, UNCOMPARED, ranks=ranks)
        is_essential = part == LOSS or (part == OUTPUT and not name)
        if self.layouts.leaves_out(name) and part != LOSS:
            row.note = "layouts leaves it out"
        elif part not in (OUTPUT, LOSS) and seen.step and self._homes.get(name) is None:
            row.note = "its layout is not known"
        elif sorted(seen.pieces) != ranks:
            row.note = "the parallel model does not have it on every rank"
            row.status, row.kind = (WRONG, "shape") if is_essential else (UNCOMPARED, "")
        else:
            stated = self._stated(seen)
            self._compare(row, seen, stated, strict=is_essential or seen.is_whole or bool(stated))
            if row.status == WRONG and row.kind != "shape" and self.plain.perturb():
                return self.judge(seen)
        row.kind = "gradient" if part in (GRADIENT, EARLY_GRADIENT) else row.kind
        return row

    def _stated(self, seen: Observation) -> Stated | None:
        """The layout that the tensor must have, as far as that is known."""
        part, name, is_whole = seen.phase, seen.key[0], seen.is_whole
        if part in (OUTPUT, LOSS):
            stated = None if is_whole or part == LOSS else self.layouts.of(name)
            ndim = max(self.plain.expected[part][seen.key].value.ndim, 1)
            fits = stated and all(each is None or each.dim < ndim for each in stated)
            return stated if fits else None
        if is_whole or not seen.step:
            return (sbps.broadcast,) * len(self.axes) if is_whole else self.layouts.of(name)
        home = self._homes[name] or ()
        # Each term of a parameter that is a sum has the whole's gradient.
        is_gradient = part in (GRADIENT, EARLY_GRADIENT)
        return tuple(sbps.broadcast if is_gradient and each.kind == "partial" else each for each in home)

    def _compare(self, row: Row, seen: Observation, stated: Stated | None, strict: bool) -> None:
        part, tensors = seen.phase, [seen.pieces[rank] for rank in row.ranks]
        expected = self.plain.expected[part][seen.key]
        axes, shape = self.axes, tuple(expected.value.shape)
        excesses: dict[Reading, float] = {}
        for reading in readings(tensors, shape, axes, stated):
            excesses[reading] = max(map(expected.excess, wholes(tensors, reading, axes)))
            if excesses[reading] <= 1:
                break
        if not excesses:
            shapes = ", ".join(str(tuple(each.shape)) for each in tensors)
            how = f"as {reading_text(stated, axes)}" if stated else "in any layout"
            row.note = f"the ranks' shapes {shapes} do not make {shape} {how}"
            row.status, row.kind = (WRONG, "shape") if strict else (UNCOMPARED, "")
            return
        reading = min(excesses, key=excesses.__getitem__)
        if excesses[reading] > 1:  # a sum that happens to come nearer explains nothing
            plain = [each for each in excesses if not self._is_open(each, part, stated, bool(shape))]
            reading = min(plain or excesses, key=excesses.__getitem__)
        replicas = wholes(tensors, reading, axes)
        row.excess, row.layout = excesses[reading], reading_text(reading, axes)
        row.error = max(expected.relative(error_between(each, expected.value)) for each in replicas)
        row.allowed = expected.relative(expected.allowed)
        if wrong := [rank for rank, each in enumerate(tensors) if each.dtype != expected.dtype]:
            row.status, row.kind, row.ranks = WRONG, "dtype", wrong
            row.note = (
                f"expected dtype {dtype_name(expected.dtype)}, actual {dtype_name(tensors[wrong[0]].dtype)}"
            )
        elif row.excess <= 1 and self._is_open(reading, part, stated):
            row.status, row.note = WRONG if strict else PENDING, pending_text(reading, axes)
            copies = tuple(sbps.broadcast if each.kind == "partial" else each for each in reading)
            first, *others = wholes(tensors, copies, axes)
            if all(torch.equal(first, other) for other in others):  # equal terms are rather a wrong scale
                row.note = explanation(tensors, copies, expected, axes)[0]
            self._accept(seen, reading, replicas[0])
        elif row.excess <= 1:
            row.status = RIGHT
            self._accept(seen, reading, replicas[0])
        elif not strict and len(replicas) < len(tensors) and _is_shuffled(replicas[0], expected):
            row.note = "the ranks hold the right elements, in an order that is no plain split"
        else:
            self._blame(row, part, tensors, reading, expected)

    def _is_open(self, reading: Reading, part: str, stated: Stated | None, on_any_axis: bool = False) -> bool:
        """Whether an output waits for a sum that nobody has vouched for. A batch's mean does so by nature."""
        given = stated or [None] * len(reading)
        return part in (OUTPUT, LOSS) and any(
            sbp.kind == "partial" and (on_any_axis or not axis.splits_batch) and said is None
            for sbp, axis, said in zip(reading, self.axes, given, strict=True)
        )

    def _accept(self, seen: Observation, reading: Reading, whole: torch.Tensor) -> None:
        if not seen.step:
            self._homes[seen.key[0]] = reading
        elif seen.phase not in (LOSS, EARLY_GRADIENT):
            self.plain.adopt(seen.phase, seen.key, whole)

    def _blame(
        self, row: Row, part: str, tensors: Sequence[torch.Tensor], reading: Reading, expected: Expected
    ) -> None:
        replicas, groups = wholes(tensors, reading, self.axes), replica_groups(as_layout(reading, self.axes))
        wrong = [number for number, each in enumerate(replicas) if expected.excess(each) > 1]
        row.status, row.ranks = WRONG, sorted(ranks[number] for ranks in groups.values() for number in wrong)
        row.note, row.lacks_reduction = explanation(tensors, reading, expected, self.axes)
        apart = any(not torch.equal(each, replicas[0]) for each in replicas)
        if apart and (part not in (OUTPUT, LOSS) or len(row.ranks) < len(tensors)):
            row.kind = "replica"


def _is_shuffled(whole: torch.Tensor, expected: Expected) -> bool:
    """Whether it has the right elements in another order, as the joined shards of a fused QKV have."""
    if not is_inexact(whole.dtype) or whole.is_complex():
        return False
    error = error_between(whole.flatten().sort().values, expected.value.flatten().sort().values)
    # Sorting brings any two large samples of one distribution close, so this must be well within rounding.
    return error.norm <= expected.allowed.norm / 4


def first_wrong(rows: Sequence[Row], early: Sequence[Row] = ()) -> Row | None:
    """`early` has the gradients from before `before_step`, which may have spread one's error over all."""
    wrong = [row for row in rows if row.status == WRONG]
    if not wrong:
        return None
    errors = sorted(row.error or 0 for row in rows)
    still = {row.name: row.error or math.inf for row in wrong}
    for row in early:
        # A term that `before_step` went on to reduce is no worse afterwards than the others.
        mended = row.lacks_reduction and still.get(row.name, 0) <= 2 * errors[len(errors) // 2]
        if row.status == WRONG and row.name in still and not mended:
            return row
    before = [row for row in rows[: rows.index(wrong[0])] if row.status != UNCOMPARED]
    culprit = wrong[0]
    while before and before[-1].status == PENDING:  # the sum that they waited for never came
        culprit = before.pop()
    culprit.status = WRONG
    return culprit
