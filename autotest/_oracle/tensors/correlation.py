"""`pcc=`: results must correlate with the reference's. Scripts copy `correlation`, so it needs only torch."""

import torch


def correlation(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Pearson's coefficient, with real and imaginary parts as separate elements.

    NaN and infinities must be the same on both sides, or it is 0, and are then left out. Where a side is
    constant, nothing is centred and it is 2ab / (a² + b²), which is 1 only for equal tensors.
    """
    wide = torch.complex128 if actual.is_complex() or expected.is_complex() else torch.float64
    both = torch.stack([each.detach().to(wide).resolve_conj().reshape(-1) for each in (actual, expected)])
    both = torch.view_as_real(both).flatten(1) if both.is_complex() else both
    finite = both.isfinite().all(0)
    if not ((both[0] == both[1]) | both.isnan().all(0))[~finite].all():
        return 0.0
    both = both[:, finite]
    if torch.equal(both[0], both[1]):
        return 1.0
    if (both == both[:, :1]).all(1).any():
        first, second = both / both.abs().max()
        return (2 * first @ second / (first @ first + second @ second)).item()
    both = both / both.abs().amax(1, keepdim=True)  # so that no square overflows
    first, second = both - both.mean(1, keepdim=True)
    return (first @ second / ((first @ first) * (second @ second)).sqrt()).clamp(-1, 1).item()
