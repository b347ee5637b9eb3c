"""Tensors, dtypes and devices, drawn with OneFlow's defaults."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

import autotest
from autotest._core.world import world
from autotest._draw.generators import NOTHING, SIZE, Generator, resolve

_FLOATS, _INTS = (torch.float32, torch.float64), (torch.int8, torch.int32, torch.int64)
_DTYPE_GROUPS: dict[str, tuple[torch.dtype | None, ...]] = {
    "None": (None,),
    "bool": (torch.bool,),
    "float": _FLOATS,
    "half": (torch.float16,),
    "bfloat16": (torch.bfloat16,),
    "complex": (torch.complex64, torch.complex128),
    "int": _INTS,
    "signed": _INTS,
    "unsigned": (torch.uint8,),
    "image": (torch.uint8, torch.float32),
    "index": _INTS[1:],
    "arithmetic": _FLOATS + _INTS,
    "pod": (*_FLOATS, *_INTS, torch.uint8, torch.bool),
    "all": (*_FLOATS, *_INTS, torch.float16, torch.bfloat16),
}


def _given(argument: Any, hint: Any = None) -> Any:
    value = resolve(argument, hint)
    return None if value is NOTHING else value


def _bounds(low: Any, high: Any, dtype: Any) -> tuple[Any, Any]:
    """A default that would leave the range empty stays open, for the core to fill in."""
    if dtype in (bool, torch.bool):
        return low, high
    whole = dtype is int or (
        isinstance(dtype, torch.dtype) and not (dtype.is_floating_point or dtype.is_complex)
    )
    least, beyond = (-10, 11) if whole else (-1, 1)
    if low is None and (high is None or high > least):
        low = least
    if high is None and low < beyond:
        high = beyond
    if low == high and not whole:  # NumPy takes this for a constant
        low = float(np.float32(low))
        high = float(np.nextafter(np.float32(low), np.float32(np.inf)))
    return low, high


def random_tensor(
    ndim: Any = None,
    dim0: Any = 1,
    dim1: Any = None,
    dim2: Any = None,
    dim3: Any = None,
    dim4: Any = None,
    low: Any = None,
    high: Any = None,
    dtype: Any = float,
    requires_grad: Any = True,
    pin_memory: Any = False,
) -> Any:
    """Left out, `ndim` is 1 to 5 and a size 1 to 7. Floats lie in [-1, 1), and integers in [-10, 10].

    `pin_memory` has no effect, as the placement decides where a tensor lies.
    """
    ndim = _given(ndim, int)
    ndim = resolve(autotest.random(1, 6), int) if ndim is None else ndim
    given = [dim0, dim1, dim2, dim3, dim4, *[None] * ndim][:ndim]
    sizes = [_given(size, SIZE) for size in given]
    shape = [autotest.random(1, 8) if size is None else size for size in sizes]
    dtype = _given(dtype) or float
    low, high = _bounds(_given(low, float), _given(high, float), dtype)
    return autotest.random_tensor(
        ndim, low=low, high=high, dtype=dtype, requires_grad=requires_grad, shape=shape
    )


def choice_tensor(
    a: Any, size: Any = None, replace: Any = True, p: Any = None, dtype: Any = int, requires_grad: Any = False
) -> Any:
    """Like `numpy.random.choice`. `dtype` is read as NumPy reads it, so `float` is float64."""
    dtype = resolve(dtype)
    if not isinstance(dtype, torch.dtype):
        dtype = torch.from_numpy(np.empty(0, dtype)).dtype
    return autotest.choice_tensor(a, size, replace, p, dtype, requires_grad)


class _Dtype(Generator):
    """In OneFlow this is a dual object, which tests compare and take the sides of."""

    pytorch = oneflow = property(Generator.value)
    __hash__ = Generator.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other or self.value() == resolve(other)


def random_dtype(seq_names: Sequence[str]) -> Generator:
    """A dtype of one of the named groups, such as `["float", "int"]`."""
    if not seq_names or any(name not in _DTYPE_GROUPS for name in seq_names):
        raise ValueError(f"random_dtype: needs a list of names from {list(_DTYPE_GROUPS)}, got {seq_names!r}")
    drawn = autotest.oneof(*dict.fromkeys(dtype for name in seq_names for dtype in _DTYPE_GROUPS[name]))
    return _Dtype(lambda *_: drawn.value(), f"random_dtype({seq_names!r})")


class DeviceName(str):
    """A run has one device, so nothing is drawn. As a string it also suits plain torch."""

    def value(self) -> str:
        return str(self)


def random_device() -> DeviceName:
    """The run's device type. The placement decides where a tensor lies, so a move to it does nothing."""
    return DeviceName(world.device)


gpu_device = random_device


def cpu_device() -> DeviceName:
    return DeviceName("cpu")
