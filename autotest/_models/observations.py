"""What a parallel run shows of one tensor, as plain data that could be saved and compared later."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

# The phases of a step. Each is also the word for its tensors in the table of layers.
OUTPUT, LOSS, GRADIENT, BUFFER, PARAMETER = "output", "loss", "gradient", "buffer", "parameter"
ACTIVATION_GRADIENT = "gradient of "  # the path goes on with "output" or "input"
EARLY_GRADIENT = "gradient ahead of before_step"
INPUTS = "inputs"  # begins the path of the gradient of one of the user's own inputs
EXTRA = " of the parallel model"  # the path of a parameter that the plain model does not have

Key = tuple[str, str]  # a qualified name of the plain model, and the path to one part of its output


class Spot(NamedTuple):
    """One tensor of the plain model. A module that runs twice in a step has outputs of calls 0 and 1."""

    name: str
    path: str = ""
    call: int = 0

    @property
    def key(self) -> Key:
        return self.name, self.path


Pieces = dict[int, list[torch.Tensor]]  # by rank, and then in the order of calls and micro-batches


@dataclass(frozen=True)
class Observation:
    """One tensor of the parallel model, in one phase of one step."""

    key: Key
    phase: str
    step: int  # of the optimizer, from 1; 0 is the model as `parallelize` left it
    pieces: Pieces  # of the ranks that have any
    is_whole: bool = False  # each piece was a DTensor, and has been gathered
    # For a weight that was found by probing: where each element of each piece is in the flattened weight.
    positions: Pieces = field(default_factory=dict)
    stored: dict[int, int] = field(default_factory=dict)  # by rank, how many elements it holds itself
