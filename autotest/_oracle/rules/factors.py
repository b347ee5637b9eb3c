"""QR, LU, LDL and least squares: signs, pivots and whatever lies beyond the rank are open."""

import math
from typing import Any

import torch

from autotest._oracle.rules.residuals import (
    apart,
    finite_part,
    forbidden,
    in_double,
    magnitude,
    mirrored,
    not_orthonormal,
    scaling_gradient,
    vanishing,
)


def qr_defects(result: Any, expected: Any, input: Any, *_: Any, **__: Any) -> dict[str, torch.Tensor]:
    q, r = result
    defects = {"an upper triangular R": apart(r, r.triu(), input)}
    if q.ndim < 2:  # mode="r"
        return defects | {"Rh R = Ah A": apart(r.mH @ r, input.mH @ input)}
    return defects | {"Q R = A": apart(q @ r, input), "orthonormal Q": not_orthonormal(q)}


def geqrf_defects(result: Any, expected: Any, input: Any) -> dict[str, torch.Tensor]:
    packed, scales = result
    rank = scales.shape[-1]
    q = torch.linalg.householder_product(packed[..., :rank], scales)
    return qr_defects([q, packed[..., :rank, :].triu()], expected, input)


def lu_defects(result: Any, expected: Any, input: Any, pivot: bool = True) -> dict[str, torch.Tensor]:
    order, lower, upper = result
    defects = {
        "a unit lower triangular L": magnitude(lower.triu() - torch.eye(*lower.shape[-2:])),
        "an upper triangular U": apart(upper, upper.triu(), input),
        "P L U = A": apart(order @ lower @ upper if pivot else lower @ upper, input),
    }
    if pivot:
        largest = math.sqrt(2) if input.imag.any() else 1  # LAPACK goes by |real| + |imag|
        defects["a permutation P"] = not_orthonormal(order) + magnitude(order * (order - 1))
        defects["the largest pivots"] = magnitude((finite_part(lower).abs() - largest).clamp(min=0))
    return defects


def first_zero_defect(diagonal: torch.Tensor, info: torch.Tensor) -> dict[str, torch.Tensor]:
    """Whether a pivot is exactly zero is up to rounding, so `info` need only fit the factors."""
    first = ((diagonal == 0).cumsum(-1) == 0).sum(-1) + 1
    return {"info names the first zero pivot": forbidden(info != first * (first <= diagonal.shape[-1]))}


def lu_factor_defects(
    result: Any, expected: Any, input: Any, pivot: bool = True, *_: Any, **__: Any
) -> dict[str, torch.Tensor]:
    packed, pivots, *info = result
    rows = input.shape[-2]
    assert ((pivots >= 1) & (pivots <= rows)).all(), (
        f"expected pivots from 1 to {rows}, actual {pivots.tolist()}"
    )
    defects = lu_defects(torch.lu_unpack(packed, pivots), expected, input, pivot)
    return defects | (first_zero_defect(packed.diagonal(0, -2, -1), info[0]) if info else {})


def ldl_product(packed: torch.Tensor, pivots: list[int], hermitian: bool) -> torch.Tensor:
    """Multiply out LAPACK's form, in which a pair of negative pivots marks a block of two rows."""
    size = end = len(packed)
    product = torch.zeros_like(packed)
    while end:
        start, other = end - 1 - (pivots[end - 1] < 0), abs(pivots[end - 1]) - 1
        assert start >= 0 and 0 <= other < size and pivots[start] == pivots[end - 1], (
            f"expected pivots in LAPACK's form, actual {pivots}"
        )
        product[start:end, start:end] = mirrored(packed[start:end, start:end], conjugate=hermitian)
        step = torch.eye(size, dtype=packed.dtype)
        step[end:, start:end] = packed[end:, start:end]
        step[[end - 1, other]] = step[[other, end - 1]]
        product, end = step @ product @ (step.mH if hermitian else step.mT), start
    return product


def ldl_defects(
    result: Any, expected: Any, input: Any, hermitian: bool = False, **_: Any
) -> dict[str, torch.Tensor]:
    packed, pivots, *info = result
    size = input.shape[-1]
    pairs = zip(packed.reshape(-1, size, size), pivots.reshape(-1, size).tolist(), strict=True)
    product = torch.stack([ldl_product(*pair, hermitian) for pair in pairs]).view(input.shape)
    defects = {
        "L D Lt = A": apart(product, mirrored(input, conjugate=hermitian)),
        "the triangle above L": apart(packed.triu(1), expected[0].triu(1), packed),
    }
    diagonal = packed.diagonal(0, -2, -1).masked_fill(pivots < 0, 1)
    return defects | (first_zero_defect(diagonal, info[0]) if info else {})


def lstsq_defects(
    result: Any, expected: Any, input: Any, *args: Any, **kwargs: Any
) -> dict[str, torch.Tensor]:
    """At full rank there is one answer. Below it, rounding decides the rank, and any minimiser is right."""
    sides: Any = args[0] if args else kwargs.get("b", kwargs.get("B"))
    got, due = result[0], expected[0]
    if sides.ndim == 1 or sides.shape == input.shape[:-1]:
        sides, got, due = sides.unsqueeze(-1), got.unsqueeze(-1), due.unsqueeze(-1)
    values = torch.linalg.svdvals(finite_part(input))
    full = ~vanishing(values, torch.float32)
    condition = (values[..., 0] / values[..., -1]).where(full, math.inf)
    misfit, size = input @ got - sides, magnitude(input)
    scale = (size * magnitude(due) + magnitude(sides)).clamp(min=1e-300)
    sensitivity = condition * (magnitude(due) + condition * magnitude(input @ due - sides) / size)
    reach = (size * (size * magnitude(got) + magnitude(sides))).clamp(min=1e-300)
    defects = {
        "the solution": (magnitude(got - due) / sensitivity.clamp(min=1e-300)).where(full, 0),
        "Ah (A X - B) = 0": magnitude(input.mH @ misfit) / reach,
    }
    if result[1].numel():
        squares = misfit.abs().square().sum(-2).view(result[1].shape)
        defects["the residuals"] = (result[1] - squares).abs().sum(-1) / scale**2
    if result[2].numel():
        # Values that rounding alone could have made may count or not.
        unclear = (values <= values[..., :1] * 1e-5).sum(-1)
        defects["the rank"] = forbidden((result[2] - expected[2]).abs() > unclear)
    if result[3].numel():
        defects["the singular values"] = apart(result[3].unsqueeze(-2), expected[3].unsqueeze(-2))
    return defects


def triangular_gradient(
    which: int, actual: Any, expected: Any, source: Any, result: Any, *_: Any, **__: Any
) -> torch.Tensor:
    """Backward divides by the diagonal of the result numbered `which`."""
    return scaling_gradient(
        actual, expected, source, vanishing(result[which].diagonal(0, -2, -1), source.dtype)
    )


def lstsq_gradient(
    actual: Any, expected: Any, source: Any, result: Any, input: Any, *_: Any, **__: Any
) -> Any:
    """Below full rank the solution jumps with the matrix, and has no gradient."""
    if not input.numel():
        return expected
    deficient = vanishing(torch.linalg.svdvals(finite_part(in_double(input))), input.dtype)
    if source is input:
        return torch.where(deficient[..., None, None], actual, expected)
    return actual if deficient.any() else expected
