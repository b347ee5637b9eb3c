"""How far a tensor is from the precise one, and how far it may be."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import torch

from autotest._oracle.closeness import epsilon, same_elements
from autotest._program.replay import is_inexact

_MARGIN = 4  # times the plain model's own error
_PERTURBED_MARGIN = 2  # times what perturbing the weights does, which is several roundings' worth already


@dataclass(frozen=True)
class Size:
    """The 2-norm sees a small error everywhere, and the largest element a large one in one place."""

    norm: float = 0.0
    peak: float = 0.0

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Size":
        if not tensor.numel():
            return cls()
        real = (
            tensor.abs() if tensor.is_complex() else tensor if tensor.is_floating_point() else tensor.double()
        )
        peak = float(torch.stack(real.aminmax()).abs().max())
        if 1e-12 < peak < 1e12 or not 0 < peak < math.inf:
            return cls(float(torch.linalg.vector_norm(real)), peak)
        return cls(float(torch.linalg.vector_norm(real / peak)) * peak, peak)  # its squares are out of range

    def __or__(self, other: "Size") -> "Size":
        return Size(max(self.norm, other.norm), max(self.peak, other.peak))

    def __mul__(self, factor: float) -> "Size":
        return Size(self.norm * factor, self.peak * factor)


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
    """One tensor of the precise run, with what is known of its rounding."""

    def __init__(self, value: torch.Tensor) -> None:
        self.value, self.dtype = value, value.dtype
        self.size = Size.of(value)
        if not math.isfinite(self.size.peak):
            self.size = Size.of(value.nan_to_num(nan=0, posinf=0, neginf=0))
        self.noise = Size()  # the plain model's error
        self.perturbed = Size()  # the largest error of a plain model whose weights were moved by a rounding
        self.usual = 0.0  # the relative error of its like, as a small tensor may be exact by luck
        self.other_dtypes: Collection[torch.dtype] = ()  # that it may have in mixed precision

    @property
    def is_count(self) -> bool:
        """Whether it holds only whole numbers, as the count of each expert's tokens does."""
        return not is_inexact(self.value.dtype) or not (self.value.is_complex() or self.value.frac().any())

    def admits(self, dtype: torch.dtype) -> bool:
        return dtype == self.dtype or (self.dtype.is_floating_point and dtype in self.other_dtypes)

    @property
    def allowed(self) -> Size:
        floor = self.size * max(self.usual, epsilon(self.dtype) / 2) if is_inexact(self.dtype) else Size()
        # A few runs tell less about the error of a tensor that has only a few elements to average over.
        scatter = 1 + 2 / math.sqrt(self.value.numel() or 1)
        return (self.noise | floor) * _MARGIN | self.perturbed * (_PERTURBED_MARGIN * scatter)

    def excess(self, actual: torch.Tensor, factor: float = 1.0) -> float:
        """The error as a multiple of what is allowed, were the tensor `factor` times as large."""
        return self.excess_of(
            error_between(actual, self.value if factor == 1 else self.value * factor), factor
        )

    def excess_of(self, error: Size, factor: float = 1.0) -> float:
        allowed = self.allowed * abs(factor)
        # The largest of many errors scatters more than their norm does.
        return max(_ratio(error.norm, allowed.norm), _ratio(error.peak, 2 * allowed.peak))

    def factor_of(self, actual: torch.Tensor) -> float:
        """The multiple of the precise tensor that is nearest to `actual`, or 0 if there is none."""
        if not actual.is_floating_point() or not self.size.norm:
            return 0.0
        return float((actual.double() * self.value).nan_to_num_(0, 0, 0).sum()) / self.size.norm**2

    def relative(self, size: Size) -> float:
        return _ratio(size.norm, self.size.norm or 1.0)


def _ratio(part: float, whole: float) -> float:
    return 0.0 if not part else part / whole if 0 < whole < math.inf else math.inf
