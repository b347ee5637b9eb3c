"""What the tensors are that a script trains, or means to, and that no model has registered."""

import math
import sys
from collections.abc import Collection, Iterable, Iterator
from typing import Any, cast

import torch

from autotest._recording.script.channel import place
from autotest._recording.script.module_trees import walk
from autotest._recording.script.tensors import local_values
from autotest._recording.script.trainers.slots import Slot

_LONGEST = 1024  # of a list that is searched for a weight


def master_of(slot: Slot, tensors: Iterable[torch.Tensor]) -> torch.Tensor | None:
    """The copy that is stepped in the place of a weight. It can be told only while they are still equal."""
    if slot.parameter.start is not None or (own := local_values(slot.parameter.tensor)) is None:
        return None
    for tensor in tensors:
        values = local_values(tensor)
        if values is not None and values.shape == own.shape and torch.equal(values.to(own), own):
            return tensor
    return None


def loose_weights(tensors: list[torch.Tensor], unheld: list[Slot]) -> list[torch.Tensor]:
    """Those that are weights in their own right, as a learned temperature is.

    None are if they may stand for the `unheld` weights, as their stale copies or as this rank's flat part.
    """
    _, world = place() or (0, 1)
    unheld_count = sum(math.prod(slot.values.layout.get("shape", ())) for slot in unheld)
    if unheld and 2 * world * sum(tensor.numel() for tensor in tensors) >= unheld_count:
        return []
    return [tensor for tensor in tensors if tensor.requires_grad and tensor.numel()]


def has_numbers_and_gradient(tensor: torch.Tensor) -> bool:
    """FSDP frees the memory of its gathered weights, which keep a gradient that it has not reduced."""
    values = local_values(tensor) if tensor.is_leaf and tensor.grad is not None else None
    return values is not None and values.untyped_storage().size() > 0


def _paths_to(tensor: torch.Tensor, name: str, node: object, depth: int = 0) -> Iterator[str]:
    if node is tensor:
        yield name
    elif issubclass(type(node), torch.nn.Module) and depth:
        for prefix, module, _ in walk(cast(torch.nn.Module, node)):
            for key, own in vars(module).get("_parameters", {}).items():
                yield from [".".join(filter(None, (name, prefix, key)))] if own is tensor else []
    elif type(node) in (list, tuple, dict) and depth < 2 and len(items := cast(Any, node)) <= _LONGEST:
        for key, item in items.items() if type(node) is dict else enumerate(items):
            yield from _paths_to(tensor, f"{name}.{key}", item, depth + 1)


def name_of(tensor: torch.Tensor, models: Iterable[torch.nn.Module], taken: Collection[str]) -> str:
    """By a model's plain list or dict that has it, or else by its global variable in the script."""
    places = [
        (f"{prefix}.{key}".lstrip("."), value)
        for model in models
        for prefix, module, _ in walk(model)
        for key, value in vars(module).items()
        if not key.startswith("_")
    ]
    places += vars(sys.modules["__main__"]).items()
    names = (path for name, value in places for path in _paths_to(tensor, name, value) if path not in taken)
    return min(names, key=lambda name: name.count("."), default=f"unnamed_{len(taken)}")
