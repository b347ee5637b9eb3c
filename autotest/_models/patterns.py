"""What the numbers of a wrong tensor say about the cause."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from autotest import sbp as sbps
from autotest._models.batches import token_counts
from autotest._models.errors import Expected, error_between
from autotest._models.mesh import Axis, Role
from autotest._models.readings import Reading
from autotest._oracle.closeness import distance, identical
from autotest._oracle.problems import show

Sums = Iterable[tuple[str, list[torch.Tensor]]]  # what the replicas give if they are reduced, and how


def _factor(actual: torch.Tensor, expected: Expected) -> float | None:
    """The number that the reference must be multiplied by to give `actual`, if there is one."""
    factor = expected.factor_of(actual)
    return factor if factor and expected.excess(actual, factor) <= 1 else None


def scaled_text(factor: float, axes: Sequence[Axis]) -> str:
    sizes = {
        "the number of micro-batches"
        if axis.role == Role.MICRO
        else f"the size of axis {axis.name}": axis.size
        for axis in axes
        if axis.role != Role.COPIES
    }
    everyone = {"the number of ranks": math.prod(axis.size for axis in axes if axis.role != Role.MICRO)}
    text = f"{factor:.2f}" if 0.1 <= abs(factor) < 1000 else f"{factor:.3g}"

    def meanings(among: dict[str, int]) -> list[str]:
        return [
            meaning
            for what, size in among.items()
            for meaning, number in ((what, size), (f"one over {what}", 1 / size))
            if size > 1 and abs(factor / number - 1) < 0.02
        ]

    found = meanings(sizes) or meanings(everyone)
    return f"it is {text} times the reference" + f", {' or '.join(found)}" * bool(found)


def terms_text(how: str, where: str) -> str:
    return (
        f"on each rank it equals this rank's term alone: the terms' {how} {where} is the reference, so an "
        "all-reduce is missing"
    )


def pending_text(reading: Reading) -> str:
    axes = reading.along("partial")
    axes = [axis for axis in axes if not axis.splits_batch] or axes
    how = "sum" if reading.on(axes[0]) == sbps.partial_sum else "mean"
    return terms_text(how, f"along axis {' and '.join(axis.name for axis in axes)}")


def sums_of(reading: Reading, pieces: Sequence[torch.Tensor]) -> Iterator[tuple[str, list[torch.Tensor]]]:
    copied = [axis for axis in reading.along("broadcast") if axis.role != Role.COPIES]
    for count in range(1, len(copied) + 1) if pieces[0].is_floating_point() else ():
        for axes, pending in itertools.product(
            itertools.combinations(copied, count), (sbps.partial_sum, sbps.partial_avg)
        ):
            yield pending_text(other := reading.but(axes, pending)), other.wholes(pieces)


def explanation(
    replicas: Sequence[torch.Tensor], sums: Sums, expected: Expected, axes: Sequence[Axis]
) -> tuple[str, bool]:
    """What is wrong with the tensor in words, and whether it only lacks an all-reduce."""
    worst = max(replicas, key=expected.excess)
    gaps = distance(worst, expected.value)
    at = tuple(int(each) for each in torch.unravel_index(gaps.argmax(), gaps.shape)) if gaps.ndim else ()
    due = expected.value[at].to(expected.dtype)
    text = f"worst at index {at}: expected {show(due)}, actual {show(worst[at])}"
    if all(identical(each, worst) for each in replicas) and worst.any():
        factor = _factor(worst, expected)
        return f"{text}\n{scaled_text(factor, axes)}" if factor else text, False
    for meaning, wholes in sums:
        if max(map(expected.excess, wholes)) <= 1:
            return f"{text}\n{meaning}", True
    if not worst.any():
        return f"{text}\nit is zero or missing, where the reference is not", False
    if None in (factors := [_factor(each, expected) for each in replicas]):
        return f"{text}\nthe replicas differ from each other", False
    listed = ", ".join(f"{each:.3g}" for each in factors)
    return f"{text}\nthe replicas are {listed} times the reference", False


def mean_of_means(reading: Reading, pieces: Sequence[torch.Tensor], expected: Expected, batch: Any) -> str:
    """The explanation, if a loss or its gradient comes right when each piece is weighted by its tokens."""
    grid, is_loss = reading.grid, expected.value.numel() == 1
    if not pieces[0].is_floating_point() or not (parts := [each for each in grid.axes if each.splits_batch]):
        return ""
    reading = reading.but(parts, sbps.partial_avg) if is_loss else reading
    fits = []
    for counts in token_counts(batch, grid):
        mean = sum(counts) / len(counts)
        weighted = [
            each.double().nan_to_num() * count / mean for each, count in zip(pieces, counts, strict=True)
        ]
        whole = reading.wholes(weighted)[0]
        if (factor := 1.0 if is_loss else expected.factor_of(whole)) and expected.excess(whole, factor) <= 1:
            fits.append((error_between(whole / factor, expected.value).norm, counts))
    if not fits:
        return ""
    own = [not any(index for axis, index in place if not axis.splits_batch) for place in grid.places]
    *others, last = itertools.compress(min(fits)[1], own)
    who = "micro-batches" if any(axis.role == Role.MICRO for axis in parts) else "ranks"
    return (
        f"the loss is a mean of means; the {who} have {', '.join(map(str, others))} and {last} tokens. "
        "Divide each sum by the number of tokens in the whole batch instead"
    )
