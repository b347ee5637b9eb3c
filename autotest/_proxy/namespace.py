"""The dual `torch`. Outside a case it is plain torch, and a name taken there turns dual inside one."""

import types
from contextlib import suppress
from typing import Any

import torch as plain_torch

from autotest._catalog.extras import EXTRA_OPS
from autotest._catalog.names import op_name
from autotest._core.device_types import is_device_type
from autotest._core.objects.tree import leaves, map_leaves
from autotest._draw.values import check_size
from autotest._oracle.rules import rule_for
from autotest._proxy.case import running_case
from autotest._proxy.modules import construct
from autotest._proxy.tensors.arguments import resolved
from autotest._proxy.tensors.tensor import on_reference

__all__ = ["torch"]

# Nothing in these takes a generator or makes a constant, and some have attributes that users assign.
_UNWRAPPED = ("torch.ops", "torch.backends", "torch.distributed", "torch.library", "torch._")
# Their result's size comes from numbers alone.
_SIZED = frozenset(
    [
        "ones",
        "zeros",
        "empty",
        "full",
        "rand",
        "randn",
        "randint",
        "randperm",
        "eye",
        "arange",
        "linspace",
        "logspace",
    ]
)


class _Proxy:
    """Stands for one of torch's own objects, and passes everything on to it."""

    __wrapped__: Any

    def __init__(self, real: Any) -> None:
        object.__setattr__(self, "__wrapped__", real)

    def __getattribute__(self, name: str) -> Any:
        own = name in ("__wrapped__", "__class__", "__mro_entries__", "__deepcopy__")
        return object.__getattribute__(self, name) if own else getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __dir__(self) -> list[str]:
        return dir(self.__wrapped__)

    def __deepcopy__(self, memo: Any) -> "_Proxy":
        return self

    def __eq__(self, other: object) -> bool:
        return self.__wrapped__ is unproxied(other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def unproxied(thing: Any) -> Any:
    return thing.__wrapped__ if isinstance(thing, _Proxy) else thing


class _Namespace(_Proxy):
    """Stands for `torch` or a submodule, and wraps the functions and classes taken from it."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__"):
            return super().__getattribute__(name)
        module = self.__wrapped__
        if module is plain_torch and name in EXTRA_OPS:
            return _Function(EXTRA_OPS[name])
        found = getattr(module, name)
        if isinstance(found, types.ModuleType):
            path = f"{module.__name__}.{name}"
            is_for_a_device = module is plain_torch and is_device_type(name)
            if is_for_a_device or path.startswith(_UNWRAPPED) or not found.__name__.startswith("torch"):
                return found
            return _Namespace(found)
        if isinstance(found, type):
            stateful = (plain_torch.nn.Module, plain_torch.optim.Optimizer)
            return _Class(found) if issubclass(found, stateful) and found not in stateful else found
        return (
            _Function(found) if isinstance(found, types.FunctionType | types.BuiltinFunctionType) else found
        )


class _Function(_Proxy):
    """Stands for a function of torch. In a case, it takes generators and gives dual tensors."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function, case = self.__wrapped__, running_case()
        if case is None:
            return function(*args, **kwargs)
        if (function.__module__ or "").startswith("torch.testing"):
            return on_reference(function, args, kwargs)
        if function in EXTRA_OPS.values():
            return case.call_torch(function, args, kwargs)
        args, kwargs = map_leaves(unproxied, resolved(function, args, kwargs))
        if function.__name__ in _SIZED:
            _check_size(function, args, kwargs)
        if function.__name__.endswith("tensor") and args and isinstance(args[0], list | tuple):
            numbers = map_leaves(lambda x: x.tolist() if isinstance(x, plain_torch.Tensor) else x, args[0])
            args = (numbers, *args[1:])
        if "device" in kwargs:
            kwargs["device"] = "cpu"
        if isinstance(function, types.BuiltinFunctionType) and not function.__name__.endswith("tensor"):
            # Plain tensors enter the case here, so that the call is a step even if all its tensors are plain.
            args, kwargs = map_leaves(
                lambda x: case.handle(case.value_of(x)) if _is_plain(x) else x, (args, kwargs)
            )
        # With dual tensors, the function's `__torch_function__` hook makes the step.
        with case.rejecting():
            result = function(*args, **kwargs)
        if not any(_is_plain(leaf) for _, leaf in leaves(result)):
            return result
        if rule_for(op_name(function)).uninitialised:
            result.data.zero_()  # so that all ranks have the same
        return map_leaves(lambda x: case.handle(case.value_of(x)) if _is_plain(x) else x, result)


def _is_plain(leaf: Any) -> bool:
    return type(leaf) in (plain_torch.Tensor, plain_torch.nn.Parameter)


def _check_size(function: Any, args: Any, kwargs: dict[str, Any]) -> None:
    shape = ()
    if not any(isinstance(leaf, plain_torch.Tensor) for _, leaf in leaves((args, kwargs))):
        with suppress(RuntimeError, TypeError, ValueError):  # the real call raises it again
            shape = function(*args, **{**kwargs, "device": "meta"}).shape
    check_size(op_name(function), shape)


class _Class(_Proxy):
    """Stands for a module or optimizer class. In a case, its instances hold dual tensors."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if running_case() is None:
            return self.__wrapped__(*args, **kwargs)
        return construct(self.__wrapped__, args, kwargs)

    def __mro_entries__(self, bases: Any) -> tuple[type]:
        return (self.__wrapped__,)

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, self.__wrapped__)

    def __subclasscheck__(self, subclass: Any) -> bool:
        return issubclass(unproxied(subclass), self.__wrapped__)

    def __or__(self, other: Any) -> Any:
        return self.__wrapped__ | unproxied(other)

    def __ror__(self, other: Any) -> Any:
        return unproxied(other) | self.__wrapped__


torch: Any = _Namespace(plain_torch)
