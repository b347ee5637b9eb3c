"""Walk a model under the names that it has without its wrappers, and find the models of a process."""

import gc
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from autotest._recording.script.trainers import deepspeed

_WRAPPED = (
    "_orig_mod",
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
    "_forward_module",
    "_original_module",
)
Placed = tuple[str, Module, Module | None]  # a module with its name and its data-parallel wrapper


def _children(module: Module) -> list[tuple[str, Module]]:
    return [(key, child) for key, child in vars(module).get("_modules", {}).items() if child is not None]


def walk(root: Module) -> Iterator[Placed]:
    waiting: list[Placed] = [("", root, None)]
    ancestors = set()
    while waiting:
        name, module, wrapper = waiting.pop()
        yield name, module, wrapper
        if isinstance(module, torch.nn.parallel.DistributedDataParallel) or deepspeed.is_engine(module):
            wrapper = module
        children = _children(module) if id(module) not in ancestors else []
        ancestors.add(id(module))
        for key, child in reversed(children):
            is_wrapped = key in _WRAPPED or (key == "module" and (len(children) == 1 or wrapper is module))
            waiting.append((name if is_wrapped else f"{name}.{key}".lstrip("."), child, wrapper))


def tensor_ids(module: Module) -> set[int]:
    own = (vars(inner) for _, inner, _ in walk(module))
    kinds = ("_parameters", "_buffers")
    return {
        id(tensor)
        for fields in own
        for kind in kinds
        for tensor in fields.get(kind, {}).values()
        if tensor is not None
    }


def shapes_of(module: Module) -> list[tuple[int, ...]]:
    """Of its parameters, in order; none if some has no numbers."""
    tensors = [
        tensor for _, inner, _ in walk(module) for tensor in vars(inner).get("_parameters", {}).values()
    ]
    distinct = {id(tensor): tensor for tensor in tensors if tensor is not None}.values()
    if any(tensor.is_meta or torch.nn.parameter.is_lazy(tensor) for tensor in distinct):
        return []
    return [tuple(tensor.shape) for tensor in distinct]


class Census:
    """All modules of this process. A module does not know its parent, so all objects are searched."""

    def __init__(self) -> None:
        objects = gc.get_objects()
        self._modules = [
            node for node in objects if issubclass(type(node), Module) and "_modules" in vars(node)
        ]
        stage: Any = getattr(
            sys.modules.get("torch.distributed.pipelining.stage"), "_PipelineStageBase", None
        )
        self.stages = sorted(node.stage_index for node in objects if stage and stage in type(node).__mro__)
        self.parameters = [node for node in objects if issubclass(type(node), torch.nn.Parameter)]
        self.owners: dict[int, Module] = {}  # by the `id` of a parameter
        self._parents: dict[int, list[Module]] = defaultdict(list)
        for module in self._modules:
            self.owners |= {id(tensor): module for tensor in vars(module).get("_parameters", {}).values()}
            for _, child in _children(module):
                self._parents[id(child)].append(module)

    def tops(self) -> list[Module]:
        return [module for module in self._modules if id(module) not in self._parents]

    def top(self, module: Module) -> Module:
        """Of several, the one with the most modules in it."""
        ancestors, waiting = {id(module): module}, [module]
        while waiting:
            for parent in self._parents.get(id(waiting.pop()), ()):
                if id(parent) not in ancestors:
                    ancestors[id(parent)] = parent
                    waiting.append(parent)
        return max(ancestors.values(), key=lambda ancestor: sum(1 for _ in walk(ancestor)))
