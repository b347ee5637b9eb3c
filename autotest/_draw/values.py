"""The elements of drawn tensors: ties, zeros and bounds as well as ordinary numbers."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from autotest._draw.aims import SMALL_WHOLE_NUMBERS, STYLES, TIED_EXTREMES, WITH_EDGES
from autotest._draw.choices import Choices
from autotest._world import world

DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
)
MAX_ELEMENTS = 2**26
_SEEDS = 2**20


def check_size(what: str, shape: Sequence[int]) -> None:
    if math.prod(size or 1 for size in shape) > MAX_ELEMENTS:
        raise ValueError(f"{what}: shape {tuple(shape)} is past the limit of {MAX_ELEMENTS:,} elements")


def value_rng(choices: Choices, name: str) -> np.random.Generator:
    return np.random.default_rng([choices.pick(f"{name}.seed", _SEEDS), *name.encode()])


def draw_values(
    choices: Choices,
    name: str,
    shape: Sequence[int],
    dtype: torch.dtype,
    low: float | None = None,
    high: float | None = None,
    nonfinite: bool = False,
) -> torch.Tensor:
    """A tensor with elements in [low, high), and in some cases with its dimensions permuted in memory."""
    chance = choices.rng.random
    style = choices.pick(
        f"{name}.style", STYLES, lambda: choices.aim.style if chance() < 0.9 else int(chance() * STYLES)
    )
    rng, count = value_rng(choices, name), math.prod(shape)
    if dtype.is_complex:
        parts = [_floats(rng, count, dtype.to_real(), low, high, style) for _ in range(2)]
        flat = torch.complex(*parts)
    elif dtype.is_floating_point:
        flat = _floats(rng, count, dtype, low, high, style)
    else:
        flat = _integers(rng, count, dtype, low, high, style)
    if style == TIED_EXTREMES and count > 2 and not dtype.is_complex:
        _tie_extremes(flat, shape[-1], rng)
    if nonfinite and count:
        _add_nonfinite(
            flat, choices.pick(f"{name}.nonfinite", 4, lambda: choices.rng.choice((0, 1, 1, 1, 2, 3))), rng
        )
    tensor = flat.reshape(tuple(shape))
    if len(shape) > 1 and choices.pick(f"{name}.strided", 2, lambda: int(chance() < 0.15)):
        return tensor.mT.contiguous().mT
    return tensor.clone()


def sometimes_conjugated(choices: Choices, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """The same elements, for a complex tensor in some cases as a view whose memory holds their conjugates."""
    if tensor.is_complex() and choices.pick(f"{name}.conjugated", 2):
        return tensor.conj_physical().conj().detach()
    return tensor


def whole_range(low: float | None, high: float | None) -> tuple[float, float]:
    """The bounds of floats, with those filled in that were left out."""
    return _range(low, high, 2, -math.inf)


def _add_nonfinite(flat: torch.Tensor, kinds: int, rng: np.random.Generator) -> None:
    """Often just one, at an end: then one rank has it and the others do not."""
    if specials := ([], [math.nan], [math.inf, -math.inf], [math.nan, math.inf, -math.inf])[kinds]:
        anywhere = rng.choice(len(flat), rng.integers(1, len(flat) // 8 + 2), replace=False).tolist()
        spots = ([-1], [-1], [0], anywhere, anywhere)[rng.integers(5)]
        flat[spots] = torch.from_numpy(rng.choice(specials, len(spots))).to(flat.dtype)


def _tie_extremes(flat: torch.Tensor, columns: int, rng: np.random.Generator) -> None:
    """Move the largest and the smallest element to the end of the first row, and repeat them in the last.

    However the tensor is split, the first and the last shard then tie, and under a split of the columns
    the later rank has the earlier element.
    """
    extremes = rng.permutation([int(flat.double().argmax()), int(flat.double().argmin())]).tolist()
    values = flat[extremes]
    flat[extremes] = flat[int(rng.integers(len(flat)))].clone()
    for offset, value in enumerate(values[: 1 + (columns > 3)]):
        flat[columns - 1 - offset] = flat[len(flat) - columns + offset] = value


def _range(low: float | None, high: float | None, reach: float, floor: float) -> tuple[float, float]:
    """Fill in the bounds that were left out, so that the range is not empty."""
    if low is None:
        low = max(floor, -reach if high is None or high > -reach else high - 2 * reach)
    if high is None:
        high = reach if low < reach else low + max(2 * reach, abs(low))
    return low, high


def _no_values(dtype: torch.dtype, low: float, high: float) -> ValueError:
    return ValueError(f"random_tensor: the range low={low!r}, high={high!r} holds no {dtype} value")


def _integers(
    rng: np.random.Generator,
    count: int,
    dtype: torch.dtype,
    low: float | None,
    high: float | None,
    style: int,
) -> torch.Tensor:
    least, most = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    low, high = _range(low, high, 10, least)
    first, last = max(math.ceil(low), least), min(math.ceil(high) - 1, most, 2**63 - 1)
    if first > last:
        raise _no_values(dtype, low, high)
    origin = min(max(0, first), last)
    if style == SMALL_WHOLE_NUMBERS:
        first, last = max(first, origin - 2), min(last, origin + 3)
    values = rng.integers(first, last, count, endpoint=True)
    if style == WITH_EDGES:
        values = np.where(rng.random(count) < 0.3, rng.choice([first, last, origin], count), values)
    return torch.from_numpy(values).to(dtype)


def _floats(
    rng: np.random.Generator,
    count: int,
    dtype: torch.dtype,
    low: float | None,
    high: float | None,
    style: int,
) -> torch.Tensor:
    info = torch.finfo(dtype)
    low, high = whole_range(low, high)
    first, last = _representable(dtype, max(low, info.min), min(high, info.max))
    if not low <= first <= last < high:
        raise _no_values(dtype, low, high)
    share = rng.random(count)
    values = first * (1 - share) + last * share
    origin = min(max(0, math.ceil(first)), math.floor(last))
    simple = [x for x in range(origin - 2, origin + 4) if first <= x <= last]
    if len(simple) < 3:
        simple = sorted({*simple, *(first * (1 - k / 4) + min(high, info.max) * k / 4 for k in range(4))})  # type: ignore[arg-type]
    if style == SMALL_WHOLE_NUMBERS:
        values = rng.choice(np.array(simple, dtype=float), count)
    elif style == WITH_EDGES and count:
        edges = np.array([first, last, *simple, origin, origin + 0.5, origin - 0.5], dtype=float)
        values = np.where(rng.random(count) < 0.3, rng.choice(edges, count), values)
        repeats = rng.choice([values.max(), values.min(), values[0]], count)
        values = np.where(rng.random(count) < 0.2, repeats, values)
    # A mean of three terms is exact only if three times the value fits the mantissa.
    spare = 3 if info.bits > 16 else 2 * (world.size > 2)
    scale = 2.0 ** (mantissa_bits(dtype) - spare)
    fraction, exponent = np.frexp(values)
    return torch.from_numpy(np.ldexp(np.trunc(fraction * scale) / scale, exponent).clip(first, last)).to(
        dtype
    )


def _representable(dtype: torch.dtype, low: float, high: float) -> tuple[float, float]:
    """The least and the greatest value of `dtype` in [low, high)."""
    bounds = torch.tensor([low, high], dtype=torch.float64).to(dtype)
    inward = torch.nextafter(bounds, torch.tensor([math.inf, -math.inf], dtype=dtype)).tolist()
    first, last = bounds.tolist()
    last = last if last < high else inward[1]
    return first if first >= low else inward[0], last if high else -torch.finfo(dtype).tiny


def mantissa_bits(dtype: torch.dtype) -> int:
    return 1 - round(math.log2(torch.finfo(dtype).eps))
