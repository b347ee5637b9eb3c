"""What the numbers of a wrong tensor say about the cause. A symptom is data, and becomes text last."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch

from autotest import sbp as sbps
from autotest._compare.assembling.assemblies import Assembly
from autotest._compare.thresholds import Expected, error_between
from autotest._oracle.evidence.problems import show
from autotest._oracle.tensors.closeness import distance, identical
from autotest._recording.batches import part_of
from autotest._recording.mesh import Axis, Grid, Role

_USUAL_PADDING = (-100, -1, 0)
_MOST_PADDINGS = 16


@dataclass(frozen=True)
class MissingReduction:
    """The ranks' tensors add up to the right one."""

    reduction: str  # "sum" or "mean"
    axes: Sequence[str]  # none if it is over whichever ranks hold the tensor

    def __str__(self) -> str:
        where = f"along axis {' and '.join(self.axes)}" if self.axes else "over the ranks that hold it"
        return (
            f"on each rank it equals this rank's term alone: the terms' {self.reduction} {where} is the "
            "reference, so an all-reduce is missing"
        )


@dataclass(frozen=True)
class Scaled:
    """It is a multiple of the right one."""

    factor: float
    meanings: Sequence[str]  # what else is that number, such as "the size of axis dp"

    @property
    def rounded(self) -> str:
        return f"{self.factor:.2f}" if 0.1 <= abs(self.factor) < 1000 else f"{self.factor:.3g}"

    def __str__(self) -> str:
        text = f"it is {self.rounded} times the reference"
        return f"{text}, {' or '.join(self.meanings)}" if self.meanings else text


@dataclass(frozen=True)
class Zero:
    """It has no element other than zero."""

    def __str__(self) -> str:
        return "it is zero or missing, where the reference is not"


@dataclass(frozen=True)
class UnequalReplicas:
    """Ranks that should have the same numbers do not."""

    factors: Sequence[float]  # if each replica is a multiple of the right tensor

    def __str__(self) -> str:
        if not self.factors:
            return "the replicas differ from each other"
        return f"the replicas are {', '.join(f'{factor:.3g}' for factor in self.factors)} times the reference"


@dataclass(frozen=True)
class MeanOfMeans:
    """It comes right when each part of the batch is weighted by its number of tokens."""

    parts: str  # "ranks" or "micro-batches"
    tokens: Sequence[int]

    def __str__(self) -> str:
        *others, last = self.tokens
        return (
            f"the loss is a mean of means; the {self.parts} have {', '.join(map(str, others))} and {last} "
            "tokens. Divide each sum by the number of tokens in the whole batch instead"
        )


Symptom = MissingReduction | Scaled | Zero | UnequalReplicas | MeanOfMeans
Sums = Iterable[tuple[MissingReduction, list[torch.Tensor]]]  # what the replicas give if they are reduced
_BY_NAME = {kind.__name__: kind for kind in (MissingReduction, Scaled, Zero, UnequalReplicas, MeanOfMeans)}


def symptom_to_json(symptom: Symptom | None) -> dict[str, Any] | None:
    return None if symptom is None else {"type": type(symptom).__name__, **asdict(symptom)}


def symptom_from_json(data: dict[str, Any] | None) -> Symptom | None:
    if data is None:
        return None
    return _BY_NAME[data["type"]](**{name: value for name, value in data.items() if name != "type"})


def _factor(actual: torch.Tensor, expected: Expected) -> float | None:
    """The number that the reference must be multiplied by to give `actual`, if there is one."""
    factor = expected.factor_of(actual)
    return factor if factor and expected.excess(actual, factor) <= 1 else None


def scaled(factor: float, axes: Sequence[Axis]) -> Scaled:
    sizes = {
        "the number of micro-batches"
        if axis.role == Role.MICRO
        else f"the size of axis {axis.name}": axis.size
        for axis in axes
        if axis.role != Role.COPIES
    }
    everyone = {"the number of ranks": math.prod(axis.size for axis in axes if axis.role != Role.MICRO)}

    def meanings(among: dict[str, int]) -> list[str]:
        return [
            meaning
            for what, size in among.items()
            for meaning, number in ((what, size), (f"one over {what}", 1 / size))
            if size > 1 and abs(factor / number - 1) < 0.02
        ]

    return Scaled(factor, meanings(sizes) or meanings(everyone))


def missing_reduction(assembly: Assembly) -> MissingReduction:
    axes = assembly.along("partial")
    axes = [axis for axis in axes if not axis.splits_batch] or axes
    reduction = "sum" if assembly.on(axes[0]) == sbps.partial_sum else "mean"
    return MissingReduction(reduction, [axis.name for axis in axes])


def sums_of(assembly: Assembly, pieces: Sequence[torch.Tensor]) -> Sums:
    if not pieces[0].is_floating_point():
        return
    copied = [axis for axis in assembly.along("broadcast") if axis.role != Role.COPIES]
    for count in range(1, len(copied) + 1):
        for axes in itertools.combinations(copied, count):
            for pending in (sbps.partial_sum, sbps.partial_avg):
                other = assembly.but(axes, pending)
                yield missing_reduction(other), other.wholes(pieces)


def worst_element(replicas: Sequence[torch.Tensor], expected: Expected) -> str:
    worst = max(replicas, key=expected.excess)
    gaps = distance(worst, expected.value)
    at = tuple(map(int, torch.unravel_index(gaps.argmax(), gaps.shape))) if gaps.ndim else ()
    due = expected.value[at].to(expected.noise.dtype)
    return f"worst at index {at}: expected {show(due)}, actual {show(worst[at])}"


def symptom_of(
    replicas: Sequence[torch.Tensor], sums: Sums, expected: Expected, axes: Sequence[Axis]
) -> Symptom | None:
    """`axes` are those whose sizes may explain a factor."""
    worst = max(replicas, key=expected.excess)
    if all(identical(replica, worst) for replica in replicas) and worst.any():
        factor = _factor(worst, expected)
        return scaled(factor, axes) if factor else None
    for reduction, wholes in sums:
        if max(map(expected.excess, wholes)) <= 1:
            return reduction
    if not worst.any():
        return Zero()
    factors = [factor for replica in replicas if (factor := _factor(replica, expected))]
    return UnequalReplicas(factors if len(factors) == len(replicas) else [])


def _token_counts(batch: Sequence[torch.Tensor], grid: Grid) -> Iterator[list[int]]:
    """Guesses at how many tokens of each piece count in the loss, where padding makes that number differ.

    Any input of whole numbers may be the labels or a mask, and the loss may skip the first position.
    """
    parts = [part_of(batch, place) for place in grid.places]
    for at, whole in enumerate(batch):
        if not whole.ndim or whole.is_complex() or (whole.is_floating_point() and whole.frac().any()):
            continue
        last = whole[..., -1:].unique().tolist()[:_MOST_PADDINGS]
        for padding in dict.fromkeys([*_USUAL_PADDING, *last]):
            for first in range(min(whole.ndim, 2)):
                counts = [int((part[at][..., first:] != padding).sum()) for part in parts]
                if len(set(counts)) > 1:
                    yield counts


def mean_of_means(
    assembly: Assembly, pieces: Sequence[torch.Tensor], expected: Expected, batch: Sequence[torch.Tensor]
) -> MeanOfMeans | None:
    """For a loss or its gradient."""
    grid, is_loss = assembly.grid, expected.value.numel() == 1
    if not pieces[0].is_floating_point() or not (parts := [axis for axis in grid.axes if axis.splits_batch]):
        return None
    assembly = assembly.but(parts, sbps.partial_avg) if is_loss else assembly
    fits = []
    for counts in _token_counts(batch, grid):
        mean = sum(counts) / len(counts)
        weighted = [
            piece.double().nan_to_num() * count / mean for piece, count in zip(pieces, counts, strict=True)
        ]
        whole = assembly.wholes(weighted)[0]
        if (factor := 1.0 if is_loss else expected.factor_of(whole)) and expected.excess(whole, factor) <= 1:
            fits.append((error_between(whole / factor, expected.value).norm, counts))
    if not fits:
        return None
    own = [not any(index for axis, index in place if not axis.splits_batch) for place in grid.places]
    who = "micro-batches" if any(axis.role == Role.MICRO for axis in parts) else "ranks"
    return MeanOfMeans(who, list(itertools.compress(min(fits)[1], own)))
