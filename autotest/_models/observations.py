"""What a parallel run shows of one tensor, as plain data that could be saved and compared later."""

from dataclasses import dataclass

import torch

from autotest._models.layers import Key


@dataclass(frozen=True)
class Observation:
    """One tensor of the parallel model, at one moment of its training."""

    key: Key  # its name in the plain model, and for an output which call and which part of it
    phase: str  # `OUTPUT`, `LOSS`, `GRADIENT` and so on; see `layers.py`
    step: int  # of the optimizer, from 1; 0 is the model as `parallelize` left it
    pieces: dict[int, torch.Tensor]  # by rank, for the ranks that have one
    is_whole: bool = False  # each piece is the whole tensor, as that of a DTensor is
    micro_batch: int = 0
