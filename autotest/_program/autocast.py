"""Autocast for the reference, which runs on the CPU but must cast as the run's device does.

The CPU and CUDA each have some eighty ops that only they cast. So during a call of the reference, the CPU's
autocast kernels give way to ones that ask the device's, on tensors without data, which dtype to use.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from autotest._core.world import world

_ENTER, _EXIT = torch.autocast.__enter__, torch.autocast.__exit__
_replaced: list[str] = []  # the device whose rules are in force, if any


def autocast_dtype() -> torch.dtype | None:
    """That of the body's `autocast`, which may name the run's device or the CPU."""
    device = world.device
    if device != "cpu" and torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


@contextmanager
def reference_autocast(dtype: torch.dtype | None) -> Iterator[None]:
    with following_autocast(), torch.autocast("cpu", dtype, enabled=dtype is not None):
        yield


def following_autocast() -> AbstractContextManager[None]:
    """For the reference: an `autocast` block for the CPU or the run's device casts as the device does.

    So user code may name the device in its own blocks, or take it from a tensor.
    """
    is_needed = world.device != "cpu" and torch.amp.is_autocast_available(world.device)
    return _following(world.device) if is_needed and torch.autocast.__enter__ is _ENTER else nullcontext()


@contextmanager
def _following(device: str) -> Iterator[None]:
    blocks: list[ExitStack] = []

    def enter(block: Any) -> Any:
        blocks.append(stack := ExitStack())
        _ENTER(block)
        if block.device in ("cpu", device):
            state = torch.is_autocast_enabled(block.device), torch.get_autocast_dtype(block.device)
            stack.enter_context(_state_of(device if block.device == "cpu" else "cpu", *state))
            if state[0] and not _replaced:
                stack.enter_context(_rules_of(device))
        return block

    def leave(block: Any, *error: Any) -> Any:
        blocks.pop().close()
        return _EXIT(block, *error)

    # A block that names no dtype takes the default, which is bfloat16 on the CPU and float16 on most devices.
    is_on = torch.is_autocast_enabled("cpu")
    with _state_of("cpu", is_on, torch.get_autocast_dtype("cpu" if is_on else device)):
        torch.autocast.__enter__, torch.autocast.__exit__ = enter, leave  # type: ignore[assignment]
        try:
            yield
        finally:
            torch.autocast.__enter__, torch.autocast.__exit__ = _ENTER, _EXIT  # type: ignore[method-assign]


@contextmanager
def _state_of(device: str, enabled: bool, dtype: torch.dtype) -> Iterator[None]:
    """Unlike `torch.autocast`, this does not ask whether the device is there."""
    before = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    torch.set_autocast_enabled(device, enabled)
    torch.set_autocast_dtype(device, dtype)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device, before[0])
        torch.set_autocast_dtype(device, before[1])


@contextmanager
def _rules_of(device: str) -> Iterator[None]:
    with ExitStack() as stack:
        library = torch.library.Library("aten", "IMPL")
        stack.callback(library._destroy)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about replacing a kernel
            for name in _cast_by(device) | _cast_by("cpu"):
                kernel = (
                    _kernel(name, device) if name in _cast_by(device) else torch.library.fallthrough_kernel
                )
                library.impl(name, kernel, "AutocastCPU")
        _replaced.append(device)
        stack.callback(_replaced.clear)
        yield


@cache
def _cast_by(device: str) -> frozenset[str]:
    """The ops that have an autocast kernel for this device type."""
    key = f"Autocast{torch._C._dispatch_key_for_device(device)}"
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    return frozenset(name for name in names if torch._C._dispatch_has_kernel_for_dispatch_key(name, key))


def _kernel(name: str, device: str) -> Callable[..., Any]:
    """Each of autocast's policies comes down to casting the inputs to the dtype of the result."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        packet, _, overload = name.removeprefix("aten::").partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        with _state_of("cpu", False, torch.get_autocast_dtype("cpu")):
            if (dtype := _result_dtype(op, (args, kwargs), device)) is not None:
                args, kwargs = tree_map_only(
                    torch.Tensor, lambda each: each.to(dtype) if _is_cast(each) else each, (args, kwargs)
                )
            return op(*args, **kwargs)

    return kernel


def _is_cast(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.dtype != torch.float64


def _result_dtype(op: Any, arguments: Any, device: str) -> torch.dtype | None:
    casting = _state_of(device, True, torch.get_autocast_dtype("cpu"))
    with casting, _disable_current_modes(), torch.no_grad(), FakeTensorMode():
        args, kwargs = tree_map_only(
            torch.Tensor, lambda each: torch.empty(each.shape, dtype=each.dtype, device=device), arguments
        )
        return next((leaf.dtype for leaf in tree_leaves(op(*args, **kwargs)) if _is_cast(leaf)), None)
