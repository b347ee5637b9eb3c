"""The plain comparison of two tensors. What it accepts is right, and the rest goes on to `rounding`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from autotest._program.replay import is_inexact, widened

_BLOCK = 1 << 17  # elements
# `torch.testing.assert_close` has these for (rtol, atol). They fill in for a tolerance that the user omits.
_TORCH_TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}


@dataclass(frozen=True)
class Strictness:
    """How closely results must agree: the decorator's tolerances, and what the hardware allows."""

    rtol: float | None = None
    atol: float | None = None
    check_dtype: bool = True
    exact_replicas: bool = True  # False where equal work may round differently: GPUs, several machines
    pcc: float | None = None
    check_values: bool = True  # if not, any elements will do, on any rank
    floor: tuple[float, float] | None = None  # the rtol and atol that the automatic allowance is at least

    @property
    def given(self) -> bool:
        return self.rtol is not None or self.atol is not None

    @property
    def automatic(self) -> "Strictness":
        """A copy without the user's tolerances.

        What passes that is only rounding, and needs no correlation.
        """
        return replace(self, rtol=None, atol=None)

    def tolerances(self, dtype: torch.dtype) -> tuple[float, float]:
        rtol, atol = _TORCH_TOLERANCES.get(dtype.to_real(), (0.0, 0.0))
        return rtol if self.rtol is None else self.rtol, atol if self.atol is None else self.atol


def epsilon(dtype: torch.dtype) -> float:
    """The relative size of one rounding. float64 has no wider type to be compared with, so it gets more."""
    return max(torch.finfo(dtype).eps, 2**-44) if is_inexact(dtype) else 0.0


def coarsest(*dtypes: torch.dtype) -> torch.dtype:
    return max(dtypes, key=epsilon)


def is_half(dtype: torch.dtype) -> bool:
    return epsilon(dtype) > 1e-4


def identical(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if first.dtype is torch.complex32:  # which torch cannot compare
        first, second = widened(first), widened(second)
    return torch.equal(first, second) or bool(same_elements(first, second).all())


def same_elements(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Like `==`, but NaN equals NaN."""
    return (first == second) | (first.isnan() & second.isnan())


def in_blocks(function: Callable[..., torch.Tensor], *tensors: torch.Tensor | None) -> torch.Tensor:
    """An elementwise `function` of tensors of one shape, block by block to keep its temporaries small."""
    first = tensors[0]
    assert first is not None
    if first.numel() <= _BLOCK:
        return function(*tensors)
    flat = [each if each is None else each.reshape(-1) for each in tensors]
    result = None
    for start in range(0, first.numel(), _BLOCK):
        block = function(*(each if each is None else each[start : start + _BLOCK] for each in flat))
        result = block.new_empty(first.numel()) if result is None else result
        result[start : start + _BLOCK] = block
    assert result is not None
    return result.view(first.shape)


def compact(sizes: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Sizes or distances of `dtype`'s numbers, in the least memory that has their range. They stay finite."""
    narrow = is_inexact(dtype) and torch.finfo(dtype).bits <= 32
    kept = torch.float32 if narrow else torch.float64
    return sizes.clamp(max=torch.finfo(kept).max).to(kept)


def distance(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Each element's gap in float64: 0 where both have the same NaN or infinity, infinite where one has."""
    common = torch.complex128 if first.is_complex() or second.is_complex() else torch.float64
    one, two = first.to(common), second.to(common)
    gap = (one - two).abs().nan_to_num(nan=math.inf, posinf=math.inf)
    if not is_inexact(first.dtype) and not is_inexact(second.dtype):
        # Large integers can differ by less than float64 tells apart.
        return gap.clamp(min=1).masked_fill(first == second, 0)
    if common.is_complex:  # beside a part that is not finite, the other has no meaning
        return gap.masked_fill(~one.isfinite() & ~two.isfinite(), 0)
    return gap.masked_fill(same_elements(one, two), 0)


def size_of(tensor: torch.Tensor) -> torch.Tensor:
    """Magnitudes in float64, with 0 for what is not finite."""
    wide = widened(tensor) if is_inexact(tensor.dtype) else tensor.double()
    return wide.abs().nan_to_num(nan=0, posinf=0)


def margin(dtype: torch.dtype) -> float:
    """How far a number may be off, as a share of its size.

    Kernels for half precision add in float32 and round once, so they need far fewer epsilons.
    """
    return epsilon(dtype) * (1.5 if is_half(dtype) else 32)


def plain_allowance(
    expected: torch.Tensor, dtype: torch.dtype, strictness: Strictness, terms: torch.Tensor | None = None
) -> torch.Tensor:
    """What a result in `dtype` may be off by, whatever its operands. `terms` has the size of its terms."""
    size = size_of(expected)
    if not strictness.check_values:
        return torch.full_like(size, math.inf)
    if strictness.given and dtype is not torch.bool:
        rtol, atol = strictness.tolerances(dtype)
        return size * rtol + atol
    if not is_inexact(dtype):
        return torch.zeros_like(size)
    info = torch.finfo(dtype)
    scale = size if terms is None else torch.maximum(size, terms)
    rounding = scale * margin(dtype) + info.tiny * info.eps * 4  # near zero, the steps have a fixed size
    if strictness.floor is None:
        return rounding
    rtol, atol = strictness.floor
    return torch.maximum(rounding, size * rtol + atol)


def differing(
    actual: torch.Tensor,
    expected: torch.Tensor,
    dtype: torch.dtype,
    strictness: Strictness,
    terms: torch.Tensor | None = None,
) -> torch.Tensor:
    """Which elements lie further apart than `plain_allowance`."""

    def apart(got: torch.Tensor, due: torch.Tensor, sizes: torch.Tensor | None) -> torch.Tensor:
        return distance(got, due) > plain_allowance(due, dtype, strictness, sizes)

    return in_blocks(apart, actual, expected, terms)
