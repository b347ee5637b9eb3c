"""What the tensors are that an optimizer holds and no module does."""

import math
import sys
from collections.abc import Collection, Iterable

import torch

from autotest._recording.script.channel import place
from autotest._recording.script.tensors import local_values
from autotest._recording.script.trainers.slots import Slot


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


def name_of(tensor: torch.Tensor, taken: Collection[str]) -> str:
    """Its variable in the script, if that is a global one."""
    variables = vars(sys.modules["__main__"])
    names = (name for name, value in variables.items() if value is tensor and name not in taken)
    return next(names, f"unnamed_{len(taken)}")
