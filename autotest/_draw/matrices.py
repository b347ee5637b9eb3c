"""Hermitian and positive definite matrices, made from a drawn tensor so that they shrink as it does."""

import torch

from autotest._draw.choices import Choices, Kind
from autotest._draw.values import draw_values, mantissa_bits, value_rng, whole_range

STRUCTURES = ("hermitian", "positive_definite")
_SPARE_BITS = 3  # as `draw_values` leaves them, for the terms of a partial layout
_CONDITION = 8  # of a positive definite matrix, at most


def draw_matrices(
    choices: Choices,
    name: str,
    shape: list[int],
    dtype: torch.dtype,
    structure: str,
    low: float | None,
    high: float | None,
) -> torch.Tensor:
    """Matrices Q diag(w) Qᴴ, whose eigenvalues lie in [low, high) but for rounding.

    The eigenvalues of one are either equal or well apart, so that its gradients are not mere noise.
    """
    low, high = _spectrum_range(structure, low, high)
    *batch, size, _ = shape
    rng = value_rng(choices, f"{name}.spectrum")
    # One in the middle half of each of `size` equal parts of the range.
    shares = (torch.arange(size) + 0.25 + torch.from_numpy(rng.random((*batch, size))) / 2) / max(size, 1)
    if size > 1 and choices.pick(
        f"{name}.repeated", Kind.SPECIAL, 2, lambda: int(choices.rng.random() < 0.25)
    ):
        first = int(rng.integers(size - 1))
        shares[..., first : int(rng.integers(first + 2, size + 1))] = shares[..., first, None].clone()
    values = low * (1 - shares) + high * shares
    drawn = draw_values(choices, name, shape, dtype)
    vectors = torch.linalg.qr(drawn.to(torch.complex128 if dtype.is_complex else torch.float64)).Q
    matrix = _rounded(vectors * values.unsqueeze(-2) @ vectors.mH, dtype, max(abs(low), abs(high)))
    lower = matrix.tril(-1)
    mirrored = lower + lower.mH + matrix.diagonal(0, -2, -1).real.diag_embed()
    return torch.empty_like(drawn).copy_(mirrored)


def _spectrum_range(structure: str, low: float | None, high: float | None) -> tuple[float, float]:
    if structure == "hermitian":
        return whole_range(low, high)
    if (low is not None and low < 0) or (high is not None and high <= 0):
        raise ValueError(
            "random_tensor: low and high bound the eigenvalues, which for structure='positive_definite' "
            f"are positive, got low={low!r}, high={high!r}"
        )
    high = max(2, (low or 0) * 2) if high is None else high
    return low or high / _CONDITION, high


def _rounded(matrix: torch.Tensor, dtype: torch.dtype, scale: float) -> torch.Tensor:
    """To multiples of one unit, which also makes zeros of the product's noise."""
    bits = mantissa_bits(dtype) - _SPARE_BITS * (mantissa_bits(dtype) > 11)
    # LAPACK's last bits depend on the processor, and all ranks must get the same.
    unit = 2.0 ** (int(torch.tensor(scale, dtype=torch.float64).frexp().exponent) - min(bits, 30))
    parts = torch.view_as_real(matrix) if matrix.is_complex() else matrix
    parts = (parts / unit).round() * unit
    return torch.view_as_complex(parts) if matrix.is_complex() else parts
