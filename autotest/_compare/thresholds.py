"""How far a tensor is from the reference, and how far it may be."""

import functools
import math
from collections.abc import Mapping
from typing import Protocol

import torch

from autotest._oracle.tensors.closeness import epsilon, same_elements
from autotest._program.replay import is_inexact
from autotest._recording.format import Noise, Phase, Recording, Size, TensorId
from autotest._recording.mesh import Coordinates

_MARGIN = 4  # times the plain model's own error
_PERTURBED_MARGIN = 2  # times what perturbing the weights does, which is several roundings' worth already


class Thresholds(Protocol):
    """What tells rounding from a fault. A live reference can run again to answer, and a stored one cannot.

    The last three methods are about the step that is being compared.
    """

    def noise_of(self, step: int, phase: Phase, tensor: TensorId) -> Noise: ...

    def widen(self) -> bool:
        """Try once more what a rounding of the weights does, and add it to each `Noise`. False if done."""
        ...

    def outputs_with(self, tensor: TensorId, value: torch.Tensor) -> Mapping[TensorId, torch.Tensor]:
        """The reference's outputs if this inner one had another value; none if that cannot be told."""
        ...

    def on_part(self, place: Coordinates) -> Mapping[tuple[Phase, TensorId], torch.Tensor]:
        """What the reference hands back for this part of the batch; nothing if that cannot be told."""
        ...


class RecordedThresholds:
    """Those of a reference that has ended, and has left only its recording."""

    def __init__(self, reference: Recording) -> None:
        self._reference = reference

    def noise_of(self, step: int, phase: Phase, tensor: TensorId) -> Noise:
        return self._reference.steps[step].noise[phase][tensor]

    def widen(self) -> bool:
        return False

    def outputs_with(self, tensor: TensorId, value: torch.Tensor) -> Mapping[TensorId, torch.Tensor]:
        return {}

    def on_part(self, place: Coordinates) -> Mapping[tuple[Phase, TensorId], torch.Tensor]:
        return {}


def error_between(actual: torch.Tensor, expected: torch.Tensor) -> Size:
    """Infinite where only one of them is NaN or infinite."""
    if actual.shape != expected.shape:
        return Size(math.inf, math.inf)
    common = (
        torch.promote_types(expected.dtype, torch.float32) if is_inexact(expected.dtype) else torch.double
    )
    gaps = actual.to(common, copy=True).sub_(expected.to(common))
    if math.isfinite((size := Size.of(gaps)).peak):
        return size
    gaps = gaps.abs().nan_to_num_(nan=math.inf, posinf=math.inf)
    return Size.of(gaps.masked_fill_(same_elements(actual.to(common), expected.to(common)), 0))


class Expected:
    """One tensor of the reference, with its threshold."""

    def __init__(self, value: torch.Tensor, noise: Noise) -> None:
        self.value, self.noise = value, noise

    @functools.cached_property
    def size(self) -> Size:
        """Of its finite elements."""
        size = Size.of(self.value)
        return size if math.isfinite(size.peak) else Size.of(self.value.nan_to_num(0, 0, 0))

    @property
    def is_count(self) -> bool:
        """Whether it holds only whole numbers, as the count of each expert's tokens does."""
        return not is_inexact(self.value.dtype) or not (self.value.is_complex() or self.value.frac().any())

    def admits(self, dtype: torch.dtype) -> bool:
        own = self.noise.dtype
        return dtype == own or (own.is_floating_point and dtype in self.noise.other_dtypes)

    @property
    def allowed(self) -> Size:
        noise = self.noise
        floor = self.size * max(noise.usual, epsilon(noise.dtype) / 2) if is_inexact(noise.dtype) else Size()
        # A few runs tell less about the error of a tensor that has only a few elements to average over.
        scatter = 1 + 2 / math.sqrt(self.value.numel() or 1)
        return (noise.own | floor) * _MARGIN | noise.perturbed * (_PERTURBED_MARGIN * scatter)

    def excess(self, actual: torch.Tensor, factor: float = 1.0) -> float:
        """The error as a multiple of what is allowed, were the tensor `factor` times as large."""
        due = self.value if factor == 1 else self.value * factor
        return self.excess_of(error_between(actual, due), factor)

    def excess_of(self, error: Size, factor: float = 1.0) -> float:
        allowed = self.allowed * abs(factor)
        # The largest of many errors scatters more than their norm does.
        return max(_ratio(error.norm, allowed.norm), _ratio(error.peak, 2 * allowed.peak))

    def factor_of(self, actual: torch.Tensor) -> float:
        """The multiple of the reference that is nearest to `actual`, or 0 if there is none."""
        if not actual.is_floating_point() or self.value.is_complex() or not self.size.norm:
            return 0.0
        return float((actual.double() * self.value).nan_to_num_(0, 0, 0).sum()) / self.size.norm**2

    def relative(self, size: Size) -> float:
        return _ratio(size.norm, self.size.norm or 1.0)


def _ratio(part: float, whole: float) -> float:
    if not part:
        return 0.0
    return part / whole if 0 < whole < math.inf else math.inf
