"""How far a matrix is from having a property. Each measure gives one number for each matrix of a batch."""

import math
from typing import Any

import torch

from autotest._oracle.rules.elements import rounding_of


def in_double(node: Any) -> Any:
    if isinstance(node, tuple | list):
        return [in_double(each) for each in node]
    inexact = torch.is_tensor(node) and rounding_of(node.dtype)
    return node.detach().to(torch.complex128) if inexact else node


def magnitude(matrix: torch.Tensor) -> torch.Tensor:
    return matrix.abs().square().sum((-2, -1)).sqrt()


def apart(got: torch.Tensor, due: torch.Tensor, scale: torch.Tensor | None = None) -> torch.Tensor:
    return magnitude(got - due) / magnitude(due if scale is None else scale).clamp(min=1e-300)


def not_orthonormal(columns: torch.Tensor) -> torch.Tensor:
    return magnitude(columns.mH @ columns - torch.eye(columns.shape[-1]))


def forbidden(wrong: torch.Tensor) -> torch.Tensor:
    """For a property that rounding cannot upset."""
    return torch.where(wrong, 1.0, 0.0)


def mirrored(matrix: torch.Tensor, upper: bool = False, conjugate: bool = True) -> torch.Tensor:
    """The matrix that one triangle stands for."""
    half = matrix.triu(1) if upper else matrix.tril(-1)
    diagonal = matrix.diagonal(0, -2, -1)
    return half + (half.mH + diagonal.real.diag_embed() if conjugate else half.mT + diagonal.diag_embed())


def finite_part(matrix: torch.Tensor) -> torch.Tensor:
    """LAPACK raises for what is not finite."""
    return matrix.masked_fill(~matrix.isfinite(), 0)


def require_sound(defects: Any, dtype: torch.dtype, size: int, actual: Any, expected: Any) -> None:
    """Each defect may be a few roundings, or a few times the reference's own."""
    got, due = defects(actual), defects(expected)
    for what, defect in got.items():
        allowed = 16 * rounding_of(dtype) * math.sqrt(size + 4) + 8 * due[what]
        wrong = torch.where(allowed.isfinite(), ~(defect <= allowed), defect.isfinite())
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            raise AssertionError(
                f"{what}{f', in matrix {at}' if at else ''}: expected a relative error of at most "
                f"{allowed[at].item():.2g}, actual {defect[at].item():.2g}"
            )


def check_factors(defects: Any, actual: Any, expected: Any, input: Any, *args: Any, **kwargs: Any) -> None:
    """`defects(result, expected, ...)` measures what is wrong with a result, in double precision."""
    due, args = in_double(expected), in_double([input, *args])
    kwargs = {name: in_double(each) for name, each in kwargs.items()}

    def measure(result: Any) -> Any:
        return defects(result, due, *args, **kwargs)

    require_sound(measure, input.dtype, max(input.shape[-2:]), in_double(actual), due)


def crowded(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Whether two of the values are so near that a gradient which divides by their gap is noise."""
    gaps = (values.unsqueeze(-1) - values.unsqueeze(-2)).abs()
    near = ~(gaps > math.sqrt(rounding_of(dtype)) * values.abs().amax(-1)[..., None, None])
    return near.sum((-2, -1)) > values.shape[-1]


def vanishing(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return ~(values.abs().amin(-1) > math.sqrt(rounding_of(dtype)) * values.abs().amax(-1))


def scaling_gradient(actual: Any, expected: Any, matrix: Any, degenerate: torch.Tensor) -> torch.Tensor:
    """At a degenerate matrix the gradient is open, but for its part along the matrix itself.

    Scaling a matrix scales its factors and makes no new choice, so that derivative always exists.
    """
    got, due, matrix = in_double([actual, expected, matrix])
    excess = ((got - due).conj() * matrix).real.sum((-2, -1))
    noise = 8 * math.sqrt(rounding_of(actual.dtype)) * (magnitude(got) + magnitude(due)) * magnitude(matrix)
    wrong = (excess.abs() > noise)[..., None, None]
    nearest = torch.where(wrong, got - (excess / magnitude(matrix) ** 2)[..., None, None] * matrix, got)
    nearest = nearest if expected.is_complex() else nearest.real
    return torch.where(degenerate[..., None, None], nearest.to(expected.dtype), expected)
