"""Reach the numbers of a script's tensors, without any effect on them."""

import sys
from collections.abc import Iterator
from typing import Any

import torch

from autotest._core.objects.parts import Form, attributes_of, children_of, form_of, is_container, step_to

_DEEPEST, _LONGEST = 4, 256


class CollectiveFailed(Exception):
    """We have waited for one of the script's collectives ahead of it, and got the error that is its own."""


def is_dtensor(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor._api")
    return isinstance(tensor, getattr(module, "DTensor", ()))


def has_own_dispatch(tensor: Any) -> bool:
    return tensor._python_dispatch


def local_values(tensor: torch.Tensor) -> torch.Tensor | None:
    """This rank's numbers as a plain tensor. None if it has none, or keeps them in a form of its own."""
    if is_dtensor(tensor):
        tensor = tensor._local_tensor  # type: ignore[attr-defined]
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        # Selective checkpointing must see the script's own wait, as it will in its second pass.
        if torch._C._len_torch_dispatch_stack():
            return None
        try:
            tensor = tensor.trigger_wait()  # type: ignore[attr-defined]
        except RuntimeError as error:
            raise CollectiveFailed(error) from None
    if has_own_dispatch(tensor) or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return None
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch.nn.parameter.is_lazy(tensor):
        return None
    return tensor.data if tensor.layout is torch.strided else tensor.detach().to_dense()


def is_term(tensor: Any) -> bool:
    """A sum over one rank is complete."""
    axes = zip(tensor.placements, tensor.device_mesh.shape, strict=True) if is_dtensor(tensor) else ()
    return any(placement.is_partial() and size > 1 for placement, size in axes)


def tensors_in(node: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    """This runs at each call of a model, so it opens only the outer levels. That leaves a KV cache closed."""
    kind: type = type(node)
    if isinstance(node, torch.Tensor):
        yield path, node
    elif depth < _DEEPEST and (is_container(kind) or (form_of(kind) == Form.OBJECT and depth < 3)):
        children = children_of(node) if is_container(kind) else attributes_of(node)
        for key, child in children.items() if len(children) <= _LONGEST else ():
            yield from tensors_in(child, path + step_to(node, key), depth + (1 if is_container(kind) else 2))


def overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """The object stays, so the script's later uses of it see the new values. Its old memory is left alone."""
    tensor.data = values.to(tensor.device, tensor.dtype)
