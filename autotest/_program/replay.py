"""Run recorded steps again on plain tensors, in their own precision or in float64."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from autotest._program.steps import Call, Var
from autotest._program.tree import leaves, map_leaves


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """The same values in the widest dtype of their kind. Integers stay as they are."""
    if not is_inexact(tensor.dtype):
        return tensor
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def detached(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def copied(tensor: torch.Tensor) -> torch.Tensor:
    """Like `clone`, but the copy of a conjugate view is one too."""
    copy = tensor.clone()
    if tensor.is_conj():
        copy.data = copy.data.conj_physical().conj()
    return copy


def filled(node: Any, tensors: Mapping[Var, Any]) -> Any:
    return map_leaves(lambda leaf: tensors[leaf] if isinstance(leaf, Var) else leaf, node)


def overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Replace the elements behind autograd's back. Expanded views, which share elements, stay."""
    if not any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
        tensor.data.copy_(values)


@contextmanager
def modes_of(step: Call) -> Iterator[None]:
    cast = step.modes.autocast
    with torch.set_grad_enabled(step.modes.grad), torch.autocast("cpu", cast, enabled=cast is not None):
        yield


def run_call(step: Call, tensors: dict[Var, torch.Tensor]) -> Any:
    """Call the reference on `tensors`, and add the results to them."""
    args, kwargs = filled((step.args, step.kwargs), tensors)
    if step.seed is not None and step.follows_seed:
        torch.default_generator.manual_seed(step.seed)
    with modes_of(step):
        if step.with_numpy:
            result = step.with_numpy(step.op.reference, args, kwargs)[0]
        elif step.slope is None:
            result = step.op.reference(*args, **kwargs)
        else:
            source = tensors[step.reads[0]]
            slope = step.slope.to(source.dtype)
            result = source.mul_(slope) if step.result == step.reads[0] else source * slope
    produced = dict(leaves(result))
    for path, leaf in leaves(step.result):
        if isinstance(leaf, Var):
            tensors[leaf] = produced[path]
    for leaf, gradient in step.all_gradients.items():
        if (found := tensors[leaf].grad if leaf in tensors else None) is not None:
            tensors[gradient] = found
    return result


def shard(whole: torch.Tensor, indices: Sequence[Sequence[int]]) -> torch.Tensor:
    """The elements at the given positions of each dimension."""
    for dim, held in enumerate(indices):
        if not isinstance(held, range):
            whole = whole.index_select(dim, torch.tensor(held, dtype=torch.long))
        elif len(held) != whole.shape[dim]:
            whole = whole.narrow(dim, held.start if held else 0, len(held))
    return whole
