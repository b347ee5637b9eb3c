"""Run recorded steps again on plain tensors, in their own precision or in float64."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from autotest._core.objects.nests import Survey
from autotest._core.objects.tree import Box, leaves, map_leaves
from autotest._program.autocast import reference_autocast
from autotest._program.invocation import Invocation, opened
from autotest._program.steps import Call, Var


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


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
        copy.data.conj_physical_()
        torch._C._set_conj(copy, True)  # assigning `data` would ask more of a back end than torch does
    return copy


def filled(node: Any, tensors: Mapping[Var, Any]) -> Any:
    """A copy of a step's arguments or results, with `tensors` in place of their variables."""
    copier = None

    def fill(leaf: Any) -> Any:
        nonlocal copier
        if type(leaf) is Box:
            copier = copier or opened(tensors.__getitem__)
            return copier(leaf)
        return tensors[leaf] if isinstance(leaf, Var) else leaf

    return map_leaves(fill, node)


def overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Replace the elements behind autograd's back. Expanded views, which share elements, stay."""
    if not any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
        tensor.data.copy_(values)


@contextmanager
def modes_of(step: Call) -> Iterator[None]:
    with torch.set_grad_enabled(step.modes.grad), reference_autocast(step.modes.autocast):
        yield


def gradient_of(tensor: Any, read: Callable[[Any], Any] = lambda tensor: tensor.grad) -> Any:
    """The tensor's `.grad`, without torch's warning for a non-leaf, whose `.grad` can be set all the same."""
    with suppress(RuntimeError):  # a view taken under `no_grad`, whose base has changed since, cannot tell
        if isinstance(tensor, torch.Tensor) and tensor.is_leaf:
            return read(tensor)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return read(tensor)


def leaves_of_result(step: Call, result: Any) -> dict[str, Any]:
    """The result's leaves by path. Only the user's code returns objects that have to be opened."""
    return Survey({"": result}).leaves if step.op.custom else dict(leaves(result))


def run_call(step: Call, tensors: dict[Var, torch.Tensor], produced: dict[str, Any] | None = None) -> Any:
    """Call the reference on `tensors`, and add the results to them.

    `produced` gets, by path, the leaves of the result and of the arguments that the call has changed.
    """
    invocation = Invocation(step, tensors.__getitem__, "reference") if step.op.custom else None
    args, kwargs = invocation.arguments if invocation else filled((step.args, step.kwargs), tensors)
    for var, gradient in step.code.given_gradients.items():
        tensors[var].grad = tensors.get(step.code.leaves.get(var) or var, tensors[var]).grad = tensors[
            gradient
        ]
    if step.draw and step.draw.follows_seed:
        torch.default_generator.manual_seed(step.draw.seed)
    with modes_of(step):
        if step.with_numpy:
            result = step.with_numpy(step.op.reference, args, kwargs)[0]
        elif step.draw is None or step.draw.slope is None:
            result = step.op.reference(*args, **kwargs)
        else:
            source = tensors[step.reads[0]]
            slope = step.draw.slope.to(source.dtype)
            result = source.mul_(slope) if step.result == step.reads[0] else source * slope
        result = invocation.finish(result) if invocation else result
    produced = {} if produced is None else produced
    produced |= leaves_of_result(step, result)
    if invocation and step.code.changes_arguments:
        produced |= Survey(invocation.roots, closures=False).leaves
    tensors |= {var: produced[path] for path, var in step.code.entries.items() if path in produced}
    for path, leaf in leaves(step.result):
        if isinstance(leaf, Var):
            tensors[leaf] = produced[path]
    for var, leaf in step.code.replaced_gradients.items():
        if var in tensors and leaf in tensors:
            tensors[leaf].grad = gradient_of(tensors[var])
    for leaf, gradient in step.all_gradients.items():
        if (found := gradient_of(tensors[leaf]) if leaf in tensors else None) is not None:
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
