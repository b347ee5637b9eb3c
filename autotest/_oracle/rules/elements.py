"""Comparisons of single elements, for results that are copies of an input's."""

import torch


def rounding_of(dtype: torch.dtype) -> float:
    return max(torch.finfo(dtype).eps, 2**-44) if dtype.is_floating_point or dtype.is_complex else 0.0


def alike(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Like `==`, but NaN equals NaN."""
    return (first == second) | (first.isnan() & second.isnan())


def require_equal(actual: torch.Tensor, expected: torch.Tensor, what: str) -> None:
    """Up to a few roundings, since a pending sum may have been added up on the way."""
    assert actual.shape == expected.shape, f"{what}: expected shape {expected.shape}, actual {actual.shape}"
    wrong = ~alike(actual, expected)
    if (eps := rounding_of(expected.dtype)) and wrong.any():
        size = expected.abs().double().nan_to_num(nan=0, posinf=0)
        wrong &= ~((actual - expected).abs() <= (size + size.median() / 2) * eps * (1 if eps > 1e-4 else 8))
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{what}: at index {at}, expected {expected[at].item()}, actual {actual[at].item()}"
        )


def require_below(indices: torch.Tensor, size: int) -> None:
    outside = indices[(indices < 0) | (indices >= size)].tolist()
    assert not outside, f"expected indices from 0 to {size - 1}, actual {outside[0]}"


def numbered(tensor: torch.Tensor) -> torch.Tensor:
    """Each element's flat position."""
    return torch.arange(tensor.numel()).view(tensor.shape)


def shared_out(actual: torch.Tensor, expected: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
    """The gradient nearest to `actual` that gives each group of tied elements its expected total."""

    def total(each: torch.Tensor) -> torch.Tensor:
        sums = torch.zeros(each.numel(), dtype=torch.float64)
        return sums.index_add(0, groups.reshape(-1), each.double().reshape(-1))[groups]

    count, excess = total(torch.ones_like(actual)), total(actual) - total(expected)
    rounded = excess.abs() <= 8 * rounding_of(actual.dtype) * total(actual.abs() + expected.abs())
    nearest = (actual - excess.masked_fill(rounded, 0) / count).to(expected.dtype)
    return torch.where((count > 1) & excess.isfinite(), nearest, expected)
