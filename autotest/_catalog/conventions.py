"""From torch's spelling of a call to that of its NumPy counterpart, and where the two mean different things.

An `OpInfo`'s `ref` only has to fit that `OpInfo`'s samples. Given other arguments it may read them
differently without any error: the third of a ufunc is `out`, and the second of `np.std` an axis. So each
function here has torch's own signature, after the `ref`, and a call that does not fit it stays with torch.
"""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

Ref = Callable[..., Any]


class Unfit(Exception):
    """Says why NumPy cannot answer for this call."""


def _require(holds: bool, why: str = "its counterpart does not take these arguments") -> None:
    if not holds:
        raise Unfit(why)


def unary(ref: Ref, input: Any) -> Any:
    return ref(input)


def binary(ref: Ref, input: Any, other: Any) -> Any:
    return ref(input, other)


def as_given(ref: Ref, /, *args: Any, **kwargs: Any) -> Any:
    """The convention of a `ref` that was written to torch's signature."""
    return ref(*args, **kwargs)


def _scaled(ref: Ref, input: Any, other: Any, *, alpha: Any = 1) -> Any:
    return ref(input, other, alpha=np.asarray(alpha, np.result_type(input, other)))


def _power(ref: Ref, input: Any, exponent: Any) -> Any:
    whole = np.result_type(input, exponent).kind in "iu"
    _require(not (whole and np.any(np.less(exponent, 0))), "NumPy has no negative powers of integers")
    return ref(input, exponent)


def _divide(ref: Ref, input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return np.floor_divide(input, other)
    if rounding_mode == "trunc" and np.result_type(input, other).kind in "iu":
        return (input - np.fmod(input, other)) // other
    return ref(input, other) if rounding_mode is None else np.trunc(ref(input, other))


def _extreme(ref: Ref, input: Any, other: Any = None) -> Any:
    _require(other is None or isinstance(other, np.ndarray))
    return ref.reduce(input, None) if other is None else ref(input, other)  # type: ignore[attr-defined]


def _close(
    ref: Ref, input: Any, other: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False
) -> Any:
    return ref(input, other, rtol, atol, equal_nan)


def _axes(input: Any, dim: Any) -> Any:
    """torch lets a scalar have a dimension 0, and mostly reads no dimensions as all."""
    if isinstance(dim, list | tuple):
        dim = tuple(dim) or None
    return dim if input.ndim else None


def _reduction(ref: Ref, input: Any, dim: Any = None, keepdim: Any = False, *, dtype: Any = None) -> Any:
    _require(dtype is None or np.can_cast(input.dtype, dtype, "same_kind"), "NumPy leaves that cast open")
    return ref(input if dtype is None else input.astype(dtype), dim=_axes(input, dim), keepdim=keepdim)


def _truth(ref: Ref, input: Any, dim: Any = None, keepdim: Any = False) -> Any:
    """Unlike other reductions, `all` and `any` read no dimensions as none."""
    return input != 0 if dim in ((), []) else _reduction(ref, input, dim, keepdim)


def _count(ref: Ref, input: Any, dim: Any = None) -> Any:
    return ref(input, dim=_axes(input, dim))


def _spread(
    ref: Ref,
    input: Any,
    dim: Any = None,
    unbiased: Any = None,
    keepdim: Any = False,
    *,
    correction: Any = None,
) -> Any:
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    lost = correction if correction is not None else int(unbiased is None or unbiased)
    return ref(input, dim=_axes(input, dim), keepdim=keepdim, ddof=lost)


def _cumulative(ref: Ref, input: Any, dim: int, *, dtype: Any = None) -> Any:
    _require(dtype is None or np.can_cast(input.dtype, dtype, "same_kind"), "NumPy leaves that cast open")
    return ref(input if dtype is None else input.astype(dtype), _axes(input, dim)).reshape(input.shape)


def _sizes(ref: Ref, input: Any, *sizes: Any, **named: Any) -> Any:
    """As in `x.permute(1, 0)`, `x.permute((1, 0))` and `x.permute(dims=(1, 0))`."""
    given = (*sizes, *named.values())
    return ref(input, tuple(given[0]) if len(given) == 1 and isinstance(given[0], list | tuple) else given)


def _broadcast(ref: Ref, input: Any, size: Any) -> Any:
    own = (1,) * (len(size) - input.ndim) + input.shape
    return ref(input, [kept if wanted == -1 else wanted for wanted, kept in zip(size, own, strict=True)])


def _squeeze(ref: Ref, input: Any, *dims: Any, dim: Any = None) -> Any:
    return ref(input, dims if len(dims) > 1 else dims[0] if dims else dim)


def _grid(ref: Ref, *tensors: Any, indexing: str | None = None) -> Any:
    return ref(*(tensors[0] if isinstance(tensors[0], list | tuple) else tensors), indexing=indexing or "ij")


def _transform(ref: Ref, input: Any, n: Any = None, dim: Any = -1, norm: Any = None) -> Any:
    return ref(input, n, dim, norm)


def _transforms(usual: Any, ref: Ref, input: Any, s: Any = None, dim: Any = None, norm: Any = None) -> Any:
    axes = [dim] if isinstance(dim, int) else usual if dim is None else dim
    sizes = [s] if isinstance(s, int) else s
    axes = list(range(-len(input.shape if sizes is None else sizes), 0)) if axes is None else axes
    return ref(input, sizes, axes, norm)


def _where(ref: Ref, condition: Any, input: Any, other: Any) -> Any:
    return ref(input, condition, other)


def _loss(ref: Ref, input: Any, target: Any, *legacy: Any, weight: Any = None, **options: Any) -> Any:
    _require(weight is None and not legacy)
    return ref(input, target, **options)


def _smooth_loss(ref: Ref, input: Any, target: Any, *legacy: Any, beta: Any = 1.0, **options: Any) -> Any:
    _require(beta != 0)
    return _loss(ref, input, target, *legacy, beta=beta, **options)


def _activation(ref: Ref, input: Any, *args: Any, inplace: Any = False, **kwargs: Any) -> Any:
    return ref(input, *args, **kwargs)


def _elu(ref: Ref, input: Any, alpha: Any = 1.0, inplace: Any = False) -> Any:
    _require(alpha >= 0)
    return ref(input, alpha)


def _search(ref: Ref, sorted_sequence: Any, input: Any, *, sorter: Any = None, **options: Any) -> Any:
    ordered = sorted_sequence if sorter is None else np.take_along_axis(sorted_sequence, sorter, -1)
    is_sorted = bool(np.all(ordered[..., :-1] <= ordered[..., 1:])) and not np.isnan(ordered).any()
    _require(is_sorted, "the result is open for a sequence that is not sorted")
    if not isinstance(input, np.ndarray):
        input = np.asarray(input, ordered.dtype if ordered.dtype.kind == "f" else None)
    return ref(sorted_sequence, input, sorter=sorter, **options)


def _all(names: str, convention: Ref, home: str = "torch") -> dict[str, Ref]:
    return {f"{home}.{name}": convention for name in names.split()}


_FUNCTIONAL = "torch.nn.functional"

# By canonical op name. Any other elementwise op takes just its operands, and the rest are `as_given`.
CONVENTIONS: dict[str, Ref] = {
    **_all("add sub", _scaled),
    **_all("pow float_power", _power),
    "torch.div": _divide,
    **_all("max min", _extreme),
    **_all("isclose allclose", _close),
    **_all("all any", _truth),
    **_all("amax amin argmax argmin aminmax mean nanmean nansum prod sum", _reduction),
    "torch.count_nonzero": _count,
    **_all("std var", _spread),
    **_all("cumsum cumprod", _cumulative),
    **_all("permute tile Tensor.repeat view_copy reshape", _sizes),
    "torch.broadcast_to": _broadcast,
    **_all("squeeze squeeze_copy", _squeeze),
    "torch.meshgrid": _grid,
    "torch.searchsorted": _search,
    "torch.equal": lambda ref, input, other: input.shape == other.shape and ref(input, other),
    **_all("real imag", lambda ref, input, attribute=None: ref(input)),
    "torch.where": _where,
    "torch.Tensor.where": lambda ref, input, condition, other: _where(ref, condition, input, other),
    **_all("polygamma special.polygamma", lambda ref, n, input: ref(input, n)),
    "torch.Tensor.polygamma": lambda ref, input, n: ref(input, n),
    "torch.clamp_min": lambda ref, input, min: ref(input, min),
    "torch.clamp_max": lambda ref, input, max: ref(input, max),
    "torch.heaviside": lambda ref, input, values: ref(input, values),
    "torch.clone": lambda ref, input, *, memory_format=None: ref(input),
    "torch.cat": lambda ref, tensors, dim=0: ref(tensors, dim),
    "torch.diag": lambda ref, input, diagonal=0: ref(input, diagonal),
    "torch.roll": lambda ref, input, shifts, dims=(): ref(input, shifts, None if dims in ((), []) else dims),
    "torch.tensor_split": lambda ref, input, parts, dim=0: ref(input, np.asarray(parts).tolist(), dim),
    **_all("unbind unbind_copy", lambda ref, input, dim=0: ref(input, dim)),
    **_all("round special.round", lambda ref, input, *, decimals=0: ref(input, decimals)),
    **_all(
        "logit special.logit",
        lambda ref, input, eps=None: ref(input if eps is None or eps < 0 else _within(input, eps)),
    ),
    "torch.nan_to_num": lambda ref, input, nan=None, posinf=None, neginf=None: ref(
        input, nan=nan or 0.0, posinf=posinf, neginf=neginf
    ),
    **_all("mvlgamma special.multigammaln", lambda ref, input, p: ref(input, p)),
    "torch.fill": lambda ref, input, value: ref(input, value),
    **_all("fft ifft rfft irfft hfft ihfft", _transform, "torch.fft"),
    **_all("fft2 ifft2 rfft2 irfft2 hfft2 ihfft2", functools.partial(_transforms, (-2, -1)), "torch.fft"),
    **_all("fftn ifftn rfftn irfftn hfftn ihfftn", functools.partial(_transforms, None), "torch.fft"),
    **_all("l1_loss mse_loss", _loss, _FUNCTIONAL),
    f"{_FUNCTIONAL}.smooth_l1_loss": _smooth_loss,
    **_all("relu mish hardsigmoid", lambda ref, input, inplace=False: ref(input), _FUNCTIONAL),
    f"{_FUNCTIONAL}.elu": _elu,
    **_all("celu selu silu prelu softplus threshold", _activation, _FUNCTIONAL),
}


def _within(input: Any, eps: float) -> Any:
    return np.where(input < eps, eps, np.where(input > 1 - eps, 1 - eps, input)).astype(input.dtype)


# Counterparts that `op_db` leaves out, though hardly a test does without them.
MORE_REFS: dict[str, Ref] = {
    "torch.mul": np.multiply,
    "torch.div": np.true_divide,
    "torch.floor_divide": np.floor_divide,  # that of `op_db` calls torch
    "torch.atan2": np.arctan2,
    "torch.hypot": np.hypot,
    **_all("matmul mm bmm mv dot linalg.matmul", np.matmul),
    "torch.vdot": np.vdot,
    "torch.outer": np.outer,
    "torch.cumsum": np.cumsum,
    "torch.cumprod": np.cumprod,
    "torch.reshape": np.reshape,
}
MORE_ELEMENTWISE = frozenset(f"torch.{name}" for name in ("mul", "div", "floor_divide", "atan2", "hypot"))

_CUTS_ON_REAL_AXIS = {
    **dict.fromkeys(("sqrt", "rsqrt", "log", "log2", "log10", "angle"), (0, np.inf)),
    **dict.fromkeys(("acos", "asin", "atanh"), (-1, 1)),
    "acosh": (1, np.inf),
    "log1p": (-1, np.inf),
}


def _on_real_axis(low: float, high: float, input: Any) -> Any:
    """Up to `low`, or from `high` on."""
    real = np.real(input)
    return np.iscomplexobj(input) and (np.imag(input) == 0) & ((real <= low) | (real >= high))


def _on_imaginary_axis(input: Any) -> Any:
    return np.iscomplexobj(input) and (np.real(input) == 0) & (np.abs(np.imag(input)) >= 1)


def _open_power(input: Any, exponent: Any) -> Any:
    """torch takes a complex power through the logarithm, and a real one of 1/2 as a square root."""
    if np.result_type(input, exponent).kind != "c":
        return np.isneginf(input) & (np.abs(exponent) == 0.5)
    return ((np.imag(input) == 0) & (np.real(input) <= 0)) | ~np.isfinite(input) | ~np.isfinite(exponent)


# The elements at which the two libraries may differ by convention, from the operands; and why.
OPEN_ELEMENTS: dict[str, tuple[Ref, str]] = {
    **{
        f"torch.{name}": (functools.partial(_on_real_axis, *ends), "on a branch cut")
        for name, ends in _CUTS_ON_REAL_AXIS.items()
    },
    **{f"torch.{name}": (_on_imaginary_axis, "on a branch cut") for name in ("atan", "asinh")},
    **{f"torch.{name}": (np.isnan, "at NaN") for name in ("sign", "sgn")},
    **{f"torch.{name}": (_open_power, "on a branch cut or not finite") for name in ("pow", "float_power")},
    "torch.heaviside": (lambda input, _: np.isnan(input), "at NaN"),
}


# How far a NaN or an infinity spreads in these depends on the algorithm.
_MIXING = re.compile(r"\.(fft|linalg)\.|_norm$|\.(addbmm|prelu|std|var|pdist|pairwise_distance)$")


def open_elements(name: str, operands: list[Any], torchs: Any, numpys: Any) -> Iterator[tuple[Any, str]]:
    """Masks of the result's elements for which neither library is wrong, each with where they lie."""
    numbers = [each for each in operands if isinstance(each, np.ndarray | int | float | complex)]
    if name in OPEN_ELEMENTS:
        find, where = OPEN_ELEMENTS[name]
        yield find(*numbers), where
    if _MIXING.search(name) and not all(np.isfinite(each).all() for each in numbers):
        yield ~np.isfinite(torchs) | ~np.isfinite(numpys), "that a NaN or an infinity reaches"
    if any(map(np.iscomplexobj, (*numbers, torchs))):
        # Which parts of an infinite complex number are NaN depends on how the formula is arranged.
        yield ~np.isfinite(torchs) & ~np.isfinite(numpys), "that are complex and not finite"
