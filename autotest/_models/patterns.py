"""What the numbers of a wrong tensor say about the cause."""

from collections.abc import Iterator, Sequence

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


def explanations(
    tensors: Sequence[torch.Tensor], reading: Reading, expected: Expected, axes: Sequence[Axis]
) -> Iterator[str]:
    replicas = wholes(tensors, reading, axes)
    worst = max(replicas, key=expected.excess)
    gaps = distance(worst, expected.value)
    at = tuple(int(each) for each in torch.unravel_index(gaps.argmax(), gaps.shape)) if gaps.ndim else ()
    due = expected.value[at].to(expected.dtype)
    yield f"worst at index {at}: expected {show(due)}, actual {show(worst[at])}"
    if not worst.any():
        yield "it is zero or missing, where the reference is not"
    elif all(identical(each, worst) for each in replicas):
        if factor := _factor(worst, expected):
            yield _scaled(factor, axes)
    else:
        yield from _why_replicas_differ(tensors, reading, expected, axes)


def _why_replicas_differ(
    tensors: Sequence[torch.Tensor], reading: Reading, expected: Expected, axes: Sequence[Axis]
) -> Iterator[str]:
    copied = [at for at, sbp in enumerate(reading) if sbp == sbps.broadcast and axes[at].size > 1]
    for at in copied if tensors[0].is_floating_point() else ():
        for pending in (sbps.partial_sum, sbps.partial_avg):
            other = (*reading[:at], pending, *reading[at + 1 :])
            if max(map(expected.excess, wholes(tensors, other, axes))) <= 1:
                yield pending_text(other, axes)
                return
    factors = [_factor(each, expected) for each in wholes(tensors, reading, axes)]
    if None not in factors:
        yield f"the replicas are {', '.join(f'{each:.3g}' for each in factors)} times the reference"
    else:
        yield "the replicas differ from each other"
