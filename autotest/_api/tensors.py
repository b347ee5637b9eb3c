"""Drawn tensors."""

import math
import numbers
from typing import Any

import torch

from autotest._draw.choices import Choices, Kind
from autotest._draw.generators import NOTHING, SIZE, draw_integer, draw_size, resolve
from autotest._draw.magnitudes import draw_scale
from autotest._draw.matrices import STRUCTURES, draw_matrices
from autotest._draw.values import DTYPES, check_size, draw_values, sometimes_conjugated, value_rng
from autotest._program.replay import is_inexact
from autotest._proxy.case import Case, required_case
from autotest._proxy.tensors.tensor import DualTensor
from autotest._proxy.tensors.values import with_autograd

__all__ = ["choice_tensor", "random_tensor"]

_PYTHON_DTYPES = {float: torch.float32, int: torch.int64, bool: torch.bool, complex: torch.complex64}
_MOST_DIMENSIONS = 32


def _given(argument: Any, hint: Any = None, default: Any = None) -> Any:
    if argument is None:
        return None
    value = resolve(argument, hint)
    return default if value is NOTHING else value


def _dtype(what: str, given: Any) -> torch.dtype:
    dtype = _PYTHON_DTYPES.get(given, given) if isinstance(given, type) else given
    if dtype not in DTYPES:
        raise TypeError(
            f"{what}: dtype must be float, int, bool, complex or an ordinary torch dtype, got {given!r}"
        )
    return dtype


def _count(what: str, name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)) or value < 0:
        raise ValueError(f"{what}: {name} must be a whole number, 0 or more, got {name}={value!r}")
    return int(value)


def _sizes(what: str, name: str, given: Any) -> list[int]:
    sizes = given if isinstance(given, list | tuple) else [given]
    return [_count(what, f"{name}[{dim}]", size) for dim, size in enumerate(sizes)]


def _size(choices: Choices, name: str, dim: int, may_grow: bool = True) -> int:
    return draw_size(choices, 8, f"{name}.size{dim}", (name, dim), may_grow)


def _shape(choices: Choices, name: str, ndim: Any, dims: list[Any], shape: Any, square: bool) -> list[int]:
    ndim, dims, shape = _given(ndim, int), [_given(size, SIZE) for size in dims], _given(shape, SIZE)
    if shape is not None:
        sizes = _sizes("random_tensor", "shape", shape)
        if ndim not in (None, len(sizes)) or any(size is not None for size in dims):
            raise ValueError(f"random_tensor: give either shape={shape!r} or ndim and dim0 to dim4, not both")
        return _squared(choices, name, sizes) if square else sizes
    if ndim is None:
        least = max([1 + square, *(dim + 1 for dim, size in enumerate(dims) if size is not None)])
        ndim = draw_integer(choices, least, max(least, 4) + 1, f"{name}.ndim", Kind.NDIM, (name, 0))
    if _count("random_tensor", "ndim", ndim) > _MOST_DIMENSIONS:
        raise ValueError(f"random_tensor: ndim={ndim} is past the limit of {_MOST_DIMENSIONS}")
    given = [
        None if size is None else _count("random_tensor", f"dim{dim}", size)
        for dim, size in enumerate([*dims, *[None] * ndim][:ndim])
    ]
    wanted = _squared(choices, name, given) if square else given
    # Only one size grows with the ranks, or the tensor would be huge.
    free = [dim for dim, size in enumerate(wanted) if size is None]
    growing = free[choices.attempt % len(free)] if free else None
    return [
        _size(choices, name, dim, dim == growing) if size is None else size for dim, size in enumerate(wanted)
    ]


def _squared(choices: Choices, name: str, sizes: list[Any]) -> list[Any]:
    """The sizes with the last two made equal. One that is left out follows the other."""
    if len(sizes) < 2:
        raise ValueError(f"random_tensor: a structure needs at least 2 dimensions, got ndim={len(sizes)}")
    given = {size for size in sizes[-2:] if size is not None}
    if len(given) > 1:
        raise ValueError(
            f"random_tensor: a structure needs square matrices, but the last two sizes are {sizes[-2]} and "
            f"{sizes[-1]}; give both the same generator, or leave one out"
        )
    size = given.pop() if given else _size(choices, name, len(sizes) - 2)
    return [*sizes[:-2], size, size]


def _bounds(low: Any, high: Any) -> tuple[Any, Any]:
    low, high = _given(low), _given(high)
    for name, bound in (("low", low), ("high", high)):
        if bound is not None and not (isinstance(bound, numbers.Real) and math.isfinite(bound)):
            raise ValueError(f"random_tensor: {name} must be a finite number, got {name}={bound!r}")
    if low is not None and high is not None and low >= high:
        raise ValueError(f"random_tensor: the range is empty: low={low!r}, high={high!r} (high is exclusive)")
    return low, high


def _scale(case: Case, name: str, dtype: torch.dtype, low: Any, high: Any) -> float:
    """A bound says which values the test is for, and so does a tolerance of its own, which is absolute."""
    if low is not None or high is not None or case.recorder.strictness.given:
        return 1
    scale = draw_scale(case.choices, name, dtype, case.choices.aim.magnitude)
    case.recorder.trace.is_scaled |= scale != 1
    return scale


def _finished(case: Case, name: str, values: torch.Tensor, requires_grad: Any) -> DualTensor:
    with with_autograd():
        leaf = values.clone() if values.is_inference() else values
        if case.include_complex:
            leaf = sometimes_conjugated(case.choices, name, leaf)
        leaf.requires_grad_(bool(_given(requires_grad, bool, True)) and is_inexact(values.dtype))
    return case.new_tensor(leaf, name)


def random_tensor(
    ndim: Any = None,
    dim0: Any = None,
    dim1: Any = None,
    dim2: Any = None,
    dim3: Any = None,
    dim4: Any = None,
    low: Any = None,
    high: Any = None,
    dtype: Any = float,
    requires_grad: Any = True,
    *,
    shape: Any = None,
    nonfinite: Any = False,
    structure: Any = None,
) -> DualTensor:
    """A drawn tensor with elements in [low, high). Any argument may be a generator.

    Left out, `ndim` is 1 to 4, a size is 1 to 8, and the range is [-2, 2), or [-10, 10) for integers.
    With neither `low` nor `high`, some cases scale that range to tiny values, and some to 1e4 and more.
    On more than four ranks, one size may be up to twice their number.
    `nonfinite=True` mixes in NaN and infinities. In-place ops on the tensor are legal.

    `structure="hermitian"` or `"positive_definite"` gives such matrices in the last two dimensions. `low` and
    `high` then bound their eigenvalues, by default to [-2, 2) and to [1/4, 2).
    """
    case = required_case("random_tensor")
    choices, name = case.choices, case.choices.name("tensor")
    if (structure := _given(structure)) not in (None, *STRUCTURES):
        raise ValueError(
            f"random_tensor: structure must be {' or '.join(map(repr, STRUCTURES))}, got {structure=}"
        )
    sizes = _shape(choices, name, ndim, [dim0, dim1, dim2, dim3, dim4], shape, structure is not None)
    check_size("random_tensor", sizes)
    given = _given(dtype, default=float)
    if given is float and case.include_complex and choices.pick("case.complex", Kind.SPECIAL, 2):
        given = complex
    kind, specials = _dtype("random_tensor", given), bool(_given(nonfinite, bool, False))
    low, high = _bounds(low, high)
    scale = _scale(case, name, kind, low, high)
    if structure is None:
        values = draw_values(choices, name, sizes, kind, low, high, specials and is_inexact(kind), scale)
    elif specials or not is_inexact(kind):
        got = "nonfinite=True" if specials else f"dtype={kind}"
        raise ValueError(f"random_tensor: {structure=} needs finite floats or complex numbers, got {got}")
    else:
        values = draw_matrices(choices, name, sizes, kind, structure, low, high).mul_(scale)
    return _finished(case, name, values, requires_grad)


def choice_tensor(
    a: Any,
    size: Any = None,
    replace: Any = True,
    p: Any = None,
    dtype: Any = None,
    requires_grad: Any = False,
) -> DualTensor:
    """A tensor of shape `size` whose elements are picked from `a`, as by `numpy.random.choice`.

    `a` is a list of numbers, or an integer that stands for `range(a)`. `p` gives their probabilities.
    """
    case = required_case("choice_tensor")
    name = case.choices.name("tensor")
    pool, shape = _given(a, SIZE), _given(size, SIZE)
    sizes = [] if shape is None else _sizes("choice_tensor", "size", shape)
    check_size("choice_tensor", sizes)
    whole = isinstance(pool, numbers.Integral)
    try:
        picks = value_rng(case.choices, name).choice(
            pool if whole else len(pool), sizes, _given(replace, bool, True), _given(p)
        )
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"choice_tensor: cannot pick size={shape!r} from a={pool!r} with p={p!r}: {error}"
        ) from None
    kind = None if (given := _given(dtype)) is None else _dtype("choice_tensor", given)
    values = (
        torch.tensor(picks, dtype=kind)
        if whole
        else torch.tensor([*pool], dtype=kind)[torch.tensor(picks)].clone()
    )
    return _finished(case, name, values, requires_grad)
