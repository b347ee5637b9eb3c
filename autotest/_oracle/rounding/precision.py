"""Look inside a step that mixes dtypes: which of them round each result, and what it gives if none does."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from autotest._core.objects.tree import leaves_of_type, map_leaves
from autotest._oracle.tensors.closeness import coarsest
from autotest._program.replay import is_inexact, widened

_aten = torch.ops.aten
_COPYING = (_aten.clone.default, _aten.copy_.default, _aten._to_copy.default)


def _rounds(dtype: Any) -> bool:
    """A cast to 8 bits is a quantisation that the program asks for, and no rounding error."""
    return isinstance(dtype, torch.dtype) and is_inexact(dtype) and dtype.itemsize > 1


def _floats(node: Any) -> list[torch.Tensor]:
    tensors = leaves_of_type(torch.Tensor, node)
    return [tensor for tensor in tensors if _rounds(tensor.dtype) and tensor.layout is torch.strided]


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The arguments that a kernel declares that it writes to."""
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    names = (
        argument.name
        for argument in func._schema.arguments
        if argument.alias_info and argument.alias_info.is_write
    )
    return leaves_of_type(torch.Tensor, [given.get(name) for name in names])


class Roundings(TorchDispatchMode):
    """Follows, for each tensor, the coarsest dtype that a kernel on the way to it has computed in.

    What was there before counts as exact, and so does a copy of it. So a result owes nothing to the dtype
    of an operand, nor to a cast that comes after it or that leads to another result.
    """

    def __init__(self) -> None:
        super().__init__()
        self._dtypes: WeakKeyDictionary[torch.UntypedStorage, torch.dtype] = WeakKeyDictionary()

    def of(self, tensor: torch.Tensor) -> torch.dtype:
        is_float = bool(_floats(tensor))
        return self._dtypes.get(tensor.untyped_storage(), torch.float64) if is_float else torch.float64

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func.is_view or not (operands := _floats((args, kwargs))):
            return result
        if func is _aten.copy_.default and args[0].nbytes == args[0].untyped_storage().nbytes():
            operands = _floats(args[1])
        inherited = coarsest(torch.float64, *map(self.of, operands))
        for tensor in _floats((result, written_by(func, args, kwargs))):
            is_copy = func in _COPYING and all(source.dtype == tensor.dtype for source in operands)
            self._dtypes[tensor.untyped_storage()] = (
                inherited if is_copy else coarsest(inherited, tensor.dtype)
            )
        return result


class Widening(TorchDispatchMode):
    """Keeps a run on float64 inputs in float64, whatever casts and constants the code has of its own."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func.is_view:
            return func(*args, **kwargs)
        written = written_by(func, args, kwargs)

        def wide(leaf: Any) -> Any:
            is_operand = bool(_floats(leaf)) and not any(leaf is tensor for tensor in written)
            return widened(leaf) if is_operand else leaf

        if _rounds(kwargs.get("dtype")) and not written:
            kwargs["dtype"] = torch.complex128 if kwargs["dtype"].is_complex else torch.float64
        args, kwargs = map_leaves(wide, (args, kwargs))
        return map_leaves(wide, func(*args, **kwargs))
