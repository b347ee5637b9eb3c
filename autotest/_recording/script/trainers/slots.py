"""What a wrapper has to tell about each weight."""

from dataclasses import dataclass, field
from typing import Any

import torch

from autotest._recording.script.events import Ranks
from autotest._recording.script.tensors import local_values


@dataclass
class Stretch:
    """A weight's elements within a tensor: all of it, or `length` from `start` on once it is flattened."""

    tensor: torch.Tensor
    layout: dict[str, Any] = field(default_factory=dict)  # fields of its `Piece`
    start: int | None = None
    length: int = 0

    def of(self, tensor: torch.Tensor | None) -> torch.Tensor | None:
        """The same elements of `tensor` itself, of its gradient or of an optimizer's state for it."""
        values = None if tensor is None else local_values(tensor)
        if values is None or self.start is None:
            return values
        return values.reshape(-1)[self.start : self.start + self.length]


@dataclass
class Slot:
    """One weight or buffer of one module."""

    module: torch.nn.Module
    attribute: str
    values: Stretch  # what the model computes with
    parameter: Stretch  # what gets the gradient, and what an optimizer should hold
    master: Stretch | None = None  # what an optimizer holds instead
    is_buffer: bool = False
    number: int = 0  # among the weights of one flat parameter

    @property
    def stepped(self) -> Stretch:
        return self.master or self.parameter


def ranks_of(*groups: Any) -> Ranks:
    """None of a group that has been destroyed."""
    known = torch.distributed.distributed_c10d._world.pg_group_ranks
    return tuple(sorted({rank for group in groups for rank in known.get(group, ())}))
