"""Take a tensor apart into the terms of a partial layout.

The terms reduce to the value bit for bit, in any order, and every rank's term matters: a rule that
treats a term as if it were the value must give a wrong answer.
"""

import numpy as np
import torch

from autotest._draw.values import mantissa_bits

_BLOCK = 1 << 18  # elements; each takes some 150 bytes while it is taken apart


def partial_terms(
    value: torch.Tensor, reduction: str, count: int, rng: np.random.Generator
) -> list[torch.Tensor]:
    if count == 1 or value.numel() == 0:
        return [value] * count
    if value.is_complex():
        parts = [partial_terms(part, reduction, count, rng) for part in (value.real, value.imag)]
        return [torch.complex(real, imaginary) for real, imaginary in zip(*parts, strict=True)]
    if value.numel() > _BLOCK:
        return _block_by_block(value, reduction, count, rng)
    numbers = (value.double() if value.is_floating_point() else value.long()).numpy(force=True).reshape(-1)
    if reduction in ("max", "min"):
        terms = _extreme_terms(numbers, value.dtype, reduction == "max", count, rng)
    elif reduction == "avg":
        terms = _mean_terms(numbers, value.dtype, count, rng)
    elif value.is_floating_point():
        terms = _float_terms(numbers, value.dtype, count, rng)
    else:
        terms = _integer_terms(numbers, value.dtype, count, rng)
    # Row 0 is special in each recipe, so every element deals the rows out anew.
    dealt = rng.permuted(terms, axis=0).reshape(count, *value.shape)
    return list(torch.from_numpy(dealt).to(value.dtype).unbind())


def _block_by_block(
    value: torch.Tensor, reduction: str, count: int, rng: np.random.Generator
) -> list[torch.Tensor]:
    terms = value.new_empty((count, value.numel()))
    for block, place in zip(value.detach().reshape(-1).split(_BLOCK), terms.split(_BLOCK, 1), strict=True):
        place.copy_(torch.stack(partial_terms(block, reduction, count, rng)))
    return list(terms.view(count, *value.shape).unbind())


def _limits(dtype: torch.dtype) -> tuple[float, float]:
    if dtype is torch.bool:
        return 0, 1
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return info.min, min(info.max, 2**63 - 1) if not dtype.is_floating_point else info.max


def _whole_terms(units: np.ndarray, room: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Integers that add up to `units` (not negative), with no partial sum beyond `units + room`."""
    reach = np.minimum(np.maximum(units, 3 * (count - 1)), room) // (count - 1)
    same_sign = units // count
    shape = (count - 1, len(units))
    negative = (rng.random(shape) < 0.5) & (reach > 0)
    bound = np.where(negative | (same_sign == 0), reach, same_sign)
    sizes = np.minimum(bound // 2 + (rng.random(shape) * (bound - bound // 2)).astype(np.int64) + 1, bound)
    rest = np.where(negative, -sizes, sizes)
    return _rows(units - rest.sum(0), rest)


def _rows(first: np.ndarray, rest: np.ndarray) -> np.ndarray:
    return np.concatenate([first[None], rest])


def _float_terms(numbers: np.ndarray, dtype: torch.dtype, count: int, rng: np.random.Generator) -> np.ndarray:
    """Count in a unit that divides the value. Sums of such terms are exact while they fit the mantissa."""
    info, bits = torch.finfo(dtype), mantissa_bits(dtype)
    size = np.abs(numbers)
    ordinary = (size == 0) | ((size < info.max / 8) & (size >= info.tiny))
    sizes = np.sort(size[telling := ordinary & (size > 0)])
    fraction, exponent = np.frexp(np.where(telling, size, sizes[len(sizes) // 2] if len(sizes) else 1.0))
    mantissa = np.where(size == 0, 0, np.ldexp(fraction, bits)).astype(np.int64)
    lowest_bit = np.where(mantissa == 0, 2 ** (bits - 2), np.minimum(mantissa & -mantissa, 2 ** (bits - 2)))
    units = mantissa // lowest_bit
    terms = _whole_terms(units, 2**bits - units, count, rng) * np.ldexp(lowest_bit * 1.0, exponent - bits)
    undivided = _rows(numbers, np.zeros((count - 1, len(numbers))))
    return np.where(ordinary, np.where(numbers < 0, -terms, terms), undivided)


def _mean_terms(numbers: np.ndarray, dtype: torch.dtype, count: int, rng: np.random.Generator) -> np.ndarray:
    with np.errstate(over="ignore"):
        total = numbers * count
    fits = torch.from_numpy(total).to(dtype).double().numpy() / count == numbers
    return np.where(fits | ~np.isfinite(numbers), _float_terms(total, dtype, count, rng), numbers)


def _integer_terms(
    numbers: np.ndarray, dtype: torch.dtype, count: int, rng: np.random.Generator
) -> np.ndarray:
    least, most = _limits(dtype)
    ordinary = numbers > least
    units = np.where(ordinary, np.abs(numbers), 0)
    terms = _whole_terms(units, (most - units) * (least < 0), count, rng)
    undivided = _rows(numbers, np.zeros((count - 1, len(numbers)), np.int64))
    return np.where(ordinary, np.where(numbers < 0, -terms, terms), undivided)


def _extreme_terms(
    numbers: np.ndarray, dtype: torch.dtype, largest: bool, count: int, rng: np.random.Generator
) -> np.ndarray:
    """One rank holds the value. The others hold less (for max), often of a larger magnitude."""
    least, most = _limits(dtype)
    gaps = rng.integers(1, 5, (count - 1, len(numbers)))
    with np.errstate(over="ignore", invalid="ignore"):
        gaps = gaps * (np.ceil(np.abs(numbers)).clip(1) if dtype.is_floating_point else 1)
        moved = (numbers - gaps if largest else numbers + gaps).clip(least, most)
    beyond = moved < numbers if largest else moved > numbers
    return _rows(numbers, np.where(beyond & np.isfinite(numbers), moved, numbers))
