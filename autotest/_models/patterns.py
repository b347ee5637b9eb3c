"""What the numbers of a wrong tensor say about the cause."""

import itertools
from collections.abc import Sequence

import torch

from autotest import sbp as sbps
from autotest._models.errors import Expected
from autotest._models.losses import Axis
from autotest._models.readings import COPIES, Reading, wholes
from autotest._oracle.closeness import distance, identical
from autotest._oracle.problems import show


def _factor(actual: torch.Tensor, expected: Expected) -> float | None:
    """The number that the reference must be multiplied by to give `actual`, if there is one."""
    if not actual.is_floating_point() or not expected.size.norm:
        return None
    factor = float((actual.double() * expected.value).sum()) / expected.size.norm**2
    return factor if factor and expected.excess(actual, factor) <= 1 else None


def _scaled(factor: float, axes: Sequence[Axis]) -> str:
    sizes = {f"the size of axis {axis.name}": axis.size for axis in axes if axis.name != COPIES}
    sizes["the number of ranks"] = int(torch.tensor([axis.size for axis in axes]).prod())
    text = f"{factor:.2f}" if 0.1 <= abs(factor) < 1000 else f"{factor:.3g}"
    meanings = [
        meaning
        for what, size in sizes.items()
        for meaning, number in ((what, size), (f"one over {what}", 1 / size))
        if size > 1 and abs(factor / number - 1) < 0.02
    ]
    meanings = [each for each in meanings if "axis" in each] or meanings
    return f"it is {text} times the reference" + f", {' or '.join(meanings)}" * bool(meanings)


def pending_text(reading: Reading, axes: Sequence[Axis]) -> str:
    sbp, axis = next(pair for pair in zip(reading, axes, strict=True) if pair[0].kind == "partial")
    how = "sum" if sbp == sbps.partial_sum else "mean"
    return (
        f"on each rank it equals this rank's term alone: the terms' {how} along axis {axis.name} is the "
        "reference, so an all-reduce is missing"
    )


def explanation(
    tensors: Sequence[torch.Tensor], reading: Reading, expected: Expected, axes: Sequence[Axis]
) -> tuple[str, bool]:
    """What is wrong with the tensor in words, and whether it only lacks an all-reduce."""
    replicas = wholes(tensors, reading, axes)
    worst = max(replicas, key=expected.excess)
    gaps = distance(worst, expected.value)
    at = tuple(int(each) for each in torch.unravel_index(gaps.argmax(), gaps.shape)) if gaps.ndim else ()
    due = expected.value[at].to(expected.dtype)
    text = f"worst at index {at}: expected {show(due)}, actual {show(worst[at])}"
    if not worst.any():
        return f"{text}\nit is zero or missing, where the reference is not", False
    if all(identical(each, worst) for each in replicas):
        return f"{text}\n{_scaled(factor, axes)}" if (factor := _factor(worst, expected)) else text, False
    copied = [axis for axis, sbp in enumerate(reading) if sbp == sbps.broadcast and axes[axis].size > 1]
    for axis, pending in itertools.product(copied, (sbps.partial_sum, sbps.partial_avg)):
        other = (*reading[:axis], pending, *reading[axis + 1 :])
        if tensors[0].is_floating_point() and max(map(expected.excess, wholes(tensors, other, axes))) <= 1:
            return f"{text}\n{pending_text(other, axes)}", True
    if None in (factors := [_factor(each, expected) for each in replicas]):
        return f"{text}\nthe replicas differ from each other", False
    return (
        f"{text}\nthe replicas are {', '.join(f'{each:.3g}' for each in factors)} times the reference",
        False,
    )
