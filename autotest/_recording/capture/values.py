"""Find the tensors and numbers inside any object, and see which of them a piece of code changes."""

import numbers
import zlib
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from autotest._adapters.dtensor.internals import frozen_copy, local_tensor
from autotest._core.objects.iterators import is_iterator
from autotest._core.objects.nests import LOOK_INSIDE, Copier, Survey
from autotest._core.objects.parts import looks_like_address
from autotest._oracle.evidence.trace import memory_of
from autotest._recording.capture.names import is_tagged
from autotest._recording.format import ABSENT

_NUMBERS = (numbers.Complex, np.bool_)
_LARGEST_INTEGER = 2**63 - 1


def _shape_of_list(node: Any) -> tuple[int, ...] | None:
    """The shape of what `Tensor.tolist` gives, or None for anything else."""
    if isinstance(node, _NUMBERS):
        return ()
    if type(node) is not list or not node or (inner := _shape_of_list(node[0])) is None:
        return None
    return (len(node), *inner) if all(_shape_of_list(item) == inner for item in node) else None


def _is_texts(node: Any) -> bool:
    return type(node) is list and bool(node) and all(type(item) is str for item in node)


def _is_value(node: Any) -> bool:
    """A list of numbers or texts is one value, so that ranks with other rows of the batch make it up."""
    if type(node) in (bool, int, float, str):  # as most of a config is
        return not looks_like_address(node)
    if isinstance(node, torch.Tensor):
        return not node.is_meta
    if isinstance(node, np.ndarray):
        return node.dtype.kind in "biufc"
    if isinstance(node, set | frozenset):
        return all(isinstance(item, numbers.Real) for item in node) or _is_texts(list(node))
    return _is_texts(node) or _shape_of_list(node) is not None


def _is_closed(node: Any) -> bool:
    if isinstance(node, torch.nn.Module):
        return is_tagged(node)
    return type(node) is list and _is_value(node)


def _hidden_parts(path: str, leaf: Any) -> dict[str, Any]:
    """What is in the containers that a survey takes as a whole."""
    if isinstance(leaf, np.ndarray) and leaf.dtype.hasobject:
        return {path: tuple(leaf.flat)}
    if isinstance(leaf, set | frozenset) and len(leaf) == 1 and not _is_value(leaf):  # more have no order
        return {path: tuple(leaf)}
    return {f"{path}.args": leaf.args} if isinstance(leaf, BaseException) else {}


def values_under(roots: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors, arrays, numbers and texts in the roots, by path. The model's modules stay closed."""
    survey = Survey(roots, whole=_is_closed)
    # A `ModelOutput` has each item as an attribute too, and frameworks leave their own marks on tensors.
    twins = {
        f"{path}.{key}"
        for path, node in survey.found.items()
        if id(node) in survey.parts and isinstance(node, Mapping)
        for key in node
        if isinstance(key, str)
    }
    marks = tuple(f"{path}._" for path, leaf in survey.leaves.items() if isinstance(leaf, torch.Tensor))
    found = {}
    for path, leaf in survey.leaves.items():
        if leaf is None or path in twins or path.startswith(marks):
            continue
        if _is_value(leaf):
            found[path] = leaf
        elif hidden := _hidden_parts(path, leaf):
            found |= values_under(hidden)
    return found


def unreadable_under(roots: Mapping[str, Any]) -> dict[str, str]:
    """By path, what the parts are that `values_under` has to pass over although they may hold values."""
    found = {}
    for path, leaf in Survey(roots, closures=False, whole=_is_closed).leaves.items():
        if is_iterator(leaf):
            found[path] = "an iterator, which comparing would use up"
        elif hidden := _hidden_parts(path, leaf):
            found |= unreadable_under(hidden)
        elif isinstance(leaf, set | frozenset) and not _is_value(leaf):
            members = {path: tuple(leaf)}
            if values_under(members) or unreadable_under(members):
                found[path] = "a set, whose members have no order by which to pair those of the two sides"
    return found


def as_tensor(value: Any) -> torch.Tensor:
    """A dense tensor stays the object that it is. A text becomes its bytes."""
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            return torch.cat([part.flatten() for part in value.unbind()])
        return value if value.layout is torch.strided else value.to_dense()
    if isinstance(value, set | frozenset):
        value = sorted(value)
    if type(value) is str or _is_texts(value):
        texts = [value] if type(value) is str else value
        data = "".join(f"{text}\0" for text in texts).encode(errors="backslashreplace")
        return torch.tensor(list(data), dtype=torch.uint8)
    array = np.array(value)
    if array.dtype.kind == "O" or (array.dtype.kind == "u" and array.max(initial=0) > _LARGEST_INTEGER):
        array = array.astype(np.float64)
    return torch.from_numpy(array.astype(np.int64) if array.dtype.kind == "u" else array)


def results_in(root: Any) -> list[tuple[str, torch.Tensor]]:
    """Everything inside that can be compared, as tensors, each after its path."""
    return [(path, as_tensor(value)) for path, value in values_under({"": root}).items()]


def frozen_results(root: Any) -> list[tuple[str, torch.Tensor]]:
    """Copies of those, which can be gathered without any effect on the originals."""
    return [(path, frozen_copy(tensor)) for path, tensor in results_in(root)]


def tensors_in(root: Any) -> list[tuple[str, torch.Tensor]]:
    """Each dense tensor inside, after its path."""
    found = {"": root} if type(root) is torch.Tensor and not vars(root) else values_under({"": root})
    return [
        (path, value)
        for path, value in found.items()
        if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested
    ]


def map_tensors(function: Callable[[torch.Tensor], Any], root: Any) -> Any:
    """A copy of the root and of all objects inside it, with `function` applied to each tensor once."""
    return Copier(lambda node: function(node) if isinstance(node, torch.Tensor) else LOOK_INSIDE)(root)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return local_tensor(tensor) if isinstance(tensor, DTensor) else tensor


def cpu_copy(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())


def fingerprint(value: Any) -> Hashable:
    """It changes when the value does, even by a write that autograd's version counter does not see."""
    if not isinstance(value, torch.Tensor | np.ndarray):
        return repr(value)
    local = local_part(as_tensor(value))
    return local.shape, local.dtype, zlib.crc32(memory_of(cpu_copy(local))) if local.numel() else 0


class Snapshot:
    """What some objects held at one moment, so that it can be told later what has become of that."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._before = {path: fingerprint(value) for path, value in values_under(roots).items()}

    def since(self, roots: Mapping[str, Any], also: Collection[str] = ()) -> dict[str, torch.Tensor]:
        """The values that are new, changed or gone, and those at the paths in `also` in any case."""
        now = values_under(roots)
        changed = [path for path, value in now.items() if fingerprint(value) != self._before.get(path)]
        gone = [path for path in self._before if path not in now]
        return values_at(now, [*changed, *gone, *also])


def values_at(values: Mapping[str, Any], paths: Collection[str]) -> dict[str, torch.Tensor]:
    return {path: as_tensor(values[path]) if path in values else ABSENT for path in paths}
