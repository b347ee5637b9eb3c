"""The elements of drawn tensors: ties, zeros and bounds as well as ordinary numbers."""

import hashlib
import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from numpy.random.bit_generator import ISeedSequence

from autotest._core.world import world
from autotest._draw.aims import SMALL_WHOLE_NUMBERS, STYLES, TIED_EXTREMES, WITH_EDGES
from autotest._draw.choices import Choices, Kind
from autotest._draw.magnitudes import draw_scale, magnitude_of_gradients

DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
)
MAX_ELEMENTS = 2**26
_SEEDS = 2**20
_INTEGER_REACH = 10


def check_size(what: str, shape: Sequence[int]) -> None:
    if math.prod(size or 1 for size in shape) > MAX_ELEMENTS:
        raise ValueError(f"{what}: shape {tuple(shape)} is past the limit of {MAX_ELEMENTS:,} elements")


class _Digest(ISeedSequence):
    """NumPy's own seed sequence takes longer than the drawing itself."""

    def __init__(self, text: str) -> None:
        self._digest = hashlib.sha256(text.encode()).digest()

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return np.frombuffer(self._digest, dtype, n_words)


def value_rng(choices: Choices, name: str) -> np.random.Generator:
    seed: Any = _Digest(f"{name}/{choices.pick(f'{name}.seed', Kind.SEED, _SEEDS)}")
    return np.random.Generator(np.random.PCG64(seed))


def draw_values(
    choices: Choices,
    name: str,
    shape: Sequence[int],
    dtype: torch.dtype,
    low: float | None = None,
    high: float | None = None,
    nonfinite: bool = False,
    scale: float = 1,
) -> torch.Tensor:
    """A tensor with elements in [low, high) times `scale`. Some have their dimensions permuted in memory."""
    if scale != 1 and not (dtype.is_floating_point or dtype.is_complex):  # so that they are not all even
        low, high = (bound * scale for bound in _range(low, high, _INTEGER_REACH, -math.inf))
        scale = 1
    flat = _elements(choices, name, shape, dtype, low, high, nonfinite)
    if scale != 1:
        flat.view(np.float64)[:] *= scale
    tensor = _tensor(flat, shape, dtype)
    if len(shape) > 1 and choices.pick(
        f"{name}.strided", Kind.LAYOUT, 2, lambda: int(choices.rng.random() < 0.15)
    ):
        return tensor.mT.contiguous().mT.clone()
    return tensor


def draw_gradient(choices: Choices, name: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Draw an output gradient. It has no zeros, each of which would hide a part of the derivative."""
    flat = _elements(choices, name, shape, dtype, None, None, False)
    flat[flat == 0] = 1.5
    if dtype is not torch.float16:  # in which a product of two scaled numbers is infinite, or zero
        flat *= draw_scale(choices, name, dtype, magnitude_of_gradients(choices))
    return _tensor(flat, shape, dtype)


def _tensor(flat: np.ndarray, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    if not flat.size:  # whose strides differ between NumPy and torch
        return torch.empty(tuple(shape), dtype=dtype)
    if dtype is torch.float32:  # NumPy converts a small array in a third of the time
        return torch.from_numpy(flat.astype(np.float32).reshape(shape)).clone()
    return torch.from_numpy(flat.reshape(shape)).to(dtype, copy=True)


def _elements(
    choices: Choices,
    name: str,
    shape: Sequence[int],
    dtype: torch.dtype,
    low: float | None,
    high: float | None,
    nonfinite: bool,
) -> np.ndarray:
    chance = choices.rng.random
    style = choices.pick(
        f"{name}.style",
        Kind.STYLE,
        STYLES,
        lambda: choices.aim.style if chance() < 0.9 else int(chance() * STYLES),
    )
    rng, count = value_rng(choices, name), math.prod(shape)
    if dtype.is_complex:
        flat = _floats(rng, 2 * count, dtype.to_real(), low, high, style).view(np.complex128)
    else:
        flat = (_floats if dtype.is_floating_point else _integers)(rng, count, dtype, low, high, style)
    if style == TIED_EXTREMES and count > 2 and not dtype.is_complex:
        _tie_extremes(flat, shape[-1], rng)
    if nonfinite and count:
        _add_nonfinite(
            flat,
            choices.pick(
                f"{name}.nonfinite", Kind.SPECIAL, 4, lambda: choices.rng.choice((0, 1, 1, 1, 2, 3))
            ),
            rng,
        )
    return flat


def sometimes_conjugated(choices: Choices, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """The same elements, for a complex tensor in some cases as a view whose memory holds their conjugates."""
    if tensor.is_complex() and choices.pick(f"{name}.conjugated", Kind.SPECIAL, 2):
        return tensor.conj_physical().conj().detach()
    return tensor


def whole_range(low: float | None, high: float | None) -> tuple[float, float]:
    """The bounds of floats, with those filled in that were left out."""
    return _range(low, high, 2, -math.inf)


def _add_nonfinite(flat: np.ndarray, kinds: int, rng: np.random.Generator) -> None:
    """Often just one, at an end: then one rank has it and the others do not."""
    if specials := ([], [math.nan], [math.inf, -math.inf], [math.nan, math.inf, -math.inf])[kinds]:
        anywhere = rng.choice(len(flat), rng.integers(1, len(flat) // 8 + 2), replace=False).tolist()
        spots = ([-1], [-1], [0], anywhere, anywhere)[rng.integers(5)]
        flat[spots] = rng.choice(specials, len(spots))


def _tie_extremes(flat: np.ndarray, columns: int, rng: np.random.Generator) -> None:
    """Move the largest and the smallest element to the end of the first row, and repeat them in the last.

    However the tensor is split, the first and the last shard then tie, and under a split of the columns
    the later rank has the earlier element.
    """
    first, second = (flat.argmax(), flat.argmin())[:: 1 if rng.random() < 0.5 else -1]
    values = flat[first], flat[second]
    flat[first] = flat[second] = flat[int(rng.random() * len(flat))]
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
) -> np.ndarray:
    least, most = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    low, high = _range(low, high, _INTEGER_REACH, least)
    first, last = max(math.ceil(low), least), min(math.ceil(high) - 1, most, 2**63 - 1)
    if first > last:
        raise _no_values(dtype, low, high)
    origin = min(max(0, first), last)
    if style == SMALL_WHOLE_NUMBERS:
        first, last = max(first, origin - 2), min(last, origin + 3)
    values = rng.integers(first, last, count, endpoint=True)
    if style == WITH_EDGES:
        values = np.where(rng.random(count) < 0.3, rng.choice([first, last, origin], count), values)
    return values


def _floats(
    rng: np.random.Generator,
    count: int,
    dtype: torch.dtype,
    low: float | None,
    high: float | None,
    style: int,
) -> np.ndarray:
    first, last, simple, edges = _landmarks(dtype, low, high)
    share = rng.random(count)
    values = _picked(simple, share) if style == SMALL_WHOLE_NUMBERS else first * (1 - share) + last * share
    if style == WITH_EDGES and count:
        values = _sprinkled(rng, values, edges, 0.3)
        values = _sprinkled(rng, values, np.array([values.max(), values.min(), values[0]]), 0.2)
    # A mean of three terms is exact only if three times the value fits the mantissa.
    spare = 3 if dtype.itemsize > 2 else 2 * (world.size > 2)
    bits = values.view(np.int64)
    bits &= -1 << (53 - mantissa_bits(dtype) + spare)
    return np.minimum(np.maximum(values, first), last)


def _sprinkled(rng: np.random.Generator, values: np.ndarray, options: np.ndarray, share: float) -> np.ndarray:
    chance = rng.random(len(values)) / share  # below 1 it is still uniform, and so also makes the pick
    return np.where(chance < 1, _picked(options, chance), values)


def _picked(options: np.ndarray, shares: np.ndarray) -> np.ndarray:
    return options.take((shares * len(options)).astype(np.intp), mode="clip")


@lru_cache(maxsize=256)
def _landmarks(
    dtype: torch.dtype, low: float | None, high: float | None
) -> tuple[float, float, np.ndarray, np.ndarray]:
    """The notable numbers of a range of floats: its first and last, its simple ones, and its edges."""
    info = torch.finfo(dtype)
    low, high = whole_range(low, high)
    first, last = _representable(dtype, max(low, info.min), min(high, info.max))
    if not low <= first <= last < high:
        raise _no_values(dtype, low, high)
    origin = min(max(0, math.ceil(first)), math.floor(last))
    simple: list[float] = [x for x in range(origin - 2, origin + 4) if first <= x <= last]
    if len(simple) < 3:
        simple = sorted({*simple, *(first * (1 - k / 4) + min(high, info.max) * k / 4 for k in range(4))})
    edges = [first, last, *simple, origin, origin + 0.5, origin - 0.5]
    return first, last, np.array(simple, dtype=float), np.array(edges, dtype=float)


def _representable(dtype: torch.dtype, low: float, high: float) -> tuple[float, float]:
    """The least and the greatest value of `dtype` in [low, high)."""
    bounds = torch.tensor([low, high], dtype=torch.float64).to(dtype)
    inward = torch.nextafter(bounds, torch.tensor([math.inf, -math.inf], dtype=dtype)).tolist()
    first, last = bounds.tolist()
    last = last if last < high else inward[1]
    return first if first >= low else inward[0], last if high else -torch.finfo(dtype).tiny


@cache
def mantissa_bits(dtype: torch.dtype) -> int:
    return 1 - round(math.log2(torch.finfo(dtype).eps))
