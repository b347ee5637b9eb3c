"""Eigenvalues and singular values, which are unique, and their vectors, which are not."""

import math
from typing import Any

import torch

from autotest._oracle.rules.elements import rounding_of
from autotest._oracle.rules.residuals import (
    apart,
    crowded,
    finite_part,
    forbidden,
    in_double,
    magnitude,
    mirrored,
    not_orthonormal,
    require_sound,
    scaling_gradient,
    vanishing,
)


def eigh_defects(result: Any, expected: Any, input: Any, UPLO: str = "L") -> dict[str, torch.Tensor]:
    (values, vectors), matrix = result, mirrored(input, UPLO.upper() == "U")
    return {
        "the eigenvalues": apart(values.unsqueeze(-2), expected[0].unsqueeze(-2)),
        "A V = V diag(w)": apart(matrix @ vectors, vectors * values.unsqueeze(-2), matrix),
        "orthonormal eigenvectors": not_orthonormal(vectors),
    }


def in_order_of(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """The expected eigenvalues, each at the place of the actual one that it pairs with, nearest first."""
    size = expected.shape[-1]
    if not expected.numel():
        return expected
    gaps = (actual.unsqueeze(-1) - expected.detach().unsqueeze(-2)).abs().double()
    gaps = gaps.nan_to_num(nan=1e300, posinf=1e300).reshape(-1, size, size)
    order, batch = torch.zeros(len(gaps), size, dtype=torch.long), torch.arange(len(gaps))
    for _ in range(size):
        pair = gaps.flatten(1).argmin(1)
        order[batch, pair // size] = pair % size
        gaps[batch, pair // size] = gaps[batch, :, pair % size] = math.inf
    return expected.gather(-1, order.view(expected.shape))


def eigvals_defects(values: Any, expected: Any, input: Any) -> dict[str, torch.Tensor]:
    """Eigenvalues are as sensitive as their vectors are near to dependent, so two stable checks back them."""
    matrix, scale = finite_part(input), magnitude(input).clamp(min=1e-300)
    sensitivity = torch.linalg.cond(torch.linalg.eig(matrix)[1]).nan_to_num(nan=1e300, posinf=1e300)
    shifted = matrix.unsqueeze(-3) - finite_part(values)[..., None, None] * torch.eye(input.shape[-1])
    paired = in_order_of(values, expected)
    return {
        "the eigenvalues, in any order": apart(values.unsqueeze(-2), paired.unsqueeze(-2), input)
        / sensitivity,
        "A - w I is singular": torch.linalg.svdvals(shifted)[..., -1].amax(-1) / scale,
        "the sum of the eigenvalues": (values.sum(-1) - input.diagonal(0, -2, -1).sum(-1)).abs() / scale,
    }


def eig_defects(result: Any, expected: Any, input: Any) -> dict[str, torch.Tensor]:
    values, vectors = result
    got, due = (torch.linalg.svdvals(finite_part(each))[..., -1] for each in (vectors, expected[1]))
    return eigvals_defects(values, expected[0], input) | {
        "A V = V diag(w)": apart(input @ vectors, vectors * values.unsqueeze(-2), input),
        "eigenvectors of length 1": magnitude(vectors.abs().square().sum(-2, keepdim=True) - 1),
        "independent eigenvectors": forbidden((due > 0.03) & (got < 1e-4)),
    }


def svd_defects(result: Any, expected: Any, input: Any, *_: Any, **__: Any) -> dict[str, torch.Tensor]:
    left, values, right = result
    rank = values.shape[-1]
    return {
        "the singular values": apart(values.unsqueeze(-2), expected[1].unsqueeze(-2)),
        "U diag(S) Vh = A": apart(left[..., :rank] * values.unsqueeze(-2) @ right[..., :rank, :], input),
        "orthonormal U": not_orthonormal(left),
        "orthonormal V": not_orthonormal(right.mH),
    }


def old_svd_defects(
    result: Any, expected: Any, input: Any, some: bool = True, compute_uv: bool = True
) -> dict[str, torch.Tensor]:
    defects = svd_defects([result[0], result[1], result[2].mH], expected, input)
    if compute_uv:
        return defects
    zeros = magnitude(result[0]) + magnitude(result[2])
    return {"the singular values": defects["the singular values"], "U and V of zeros": zeros}


def check_svd_lowrank(result: Any, input: Any, q: Any = 6, niter: Any = 2, M: Any = None) -> None:
    """Whichever subspace was drawn, the factors are the SVD of the matrix projected on it."""
    matrix = in_double(input if M is None else input - M)
    if not matrix.numel() or not matrix.isfinite().all():
        return
    exact, rank = torch.linalg.svd(matrix, full_matrices=False), result[1].shape[-1]
    best = in_double([exact[0][..., :rank], exact[1][..., :rank], exact[2].mH[..., :rank]])
    fits = exact[1][..., rank:].sum(-1) <= rounding_of(input.dtype) * exact[1][..., 0]

    def defects(factors: Any) -> dict[str, torch.Tensor]:
        left, values, right = factors
        product = left * values.unsqueeze(-2) @ right.mH
        return {
            "orthonormal U": not_orthonormal(left),
            "orthonormal V": not_orthonormal(right),
            "descending S": forbidden((values.real.diff() > 0).any(-1) | (values.real < 0).any(-1)),
            "U diag(S) Vh projects A": torch.minimum(
                apart(product, left @ left.mH @ matrix, matrix),
                apart(product, matrix @ right @ right.mH, matrix),
            ),
            # An unlucky draw is ill-conditioned, and costs digits.
            "U diag(S) Vh = A, whose rank is at most q": apart(product, matrix) * fits / 256,
        }

    require_sound(defects, input.dtype, max(input.shape[-2:]), in_double(result), best)


def check_pca_lowrank(result: Any, input: Any, q: Any = None, center: bool = True, niter: Any = 2) -> None:
    check_svd_lowrank(result, input - input.mean(-2, keepdim=True) if center else input)


def eigh_gradient(actual: Any, expected: Any, source: Any, result: Any, _: Any, UPLO: str = "L") -> Any:
    values = result if torch.is_tensor(result) else result[0]
    return scaling_gradient(
        actual, expected, mirrored(source, UPLO.upper() == "U"), crowded(values, source.dtype)
    )


def eig_gradient(actual: Any, expected: Any, source: Any, result: Any, _: Any) -> Any:
    """Rounding pulls a defective eigenvalue far apart, so that case shows in the vectors."""
    values, vectors = torch.linalg.eig(finite_part(in_double(source)))
    defective = vanishing(torch.linalg.svdvals(vectors), source.dtype)
    nearest = scaling_gradient(actual, expected, source, crowded(values, source.dtype))
    return torch.where(defective[..., None, None], actual, nearest)


def svd_gradient(actual: Any, expected: Any, source: Any, result: Any, *_: Any, **__: Any) -> Any:
    values = result if torch.is_tensor(result) else result[1]
    degenerate = crowded(values, source.dtype) | vanishing(values, source.dtype)
    return scaling_gradient(actual, expected, source, degenerate)


def lowrank_gradient(actual: Any, expected: Any, source: Any, result: Any, *_: Any, **__: Any) -> Any:
    degenerate = crowded(result[1], source.dtype) | vanishing(result[1], source.dtype)
    return actual if degenerate.any() else expected
