"""Cut a batch into the parts that the ranks and their micro-batches get."""

from typing import Any

import torch

from autotest._recording.capture.values import map_tensors, tensors_in
from autotest._recording.mesh import Coordinates, Role


def rows_of(batch: Any) -> int:
    """The batch's size, which is the length of its first tensor."""
    return next((len(tensor) for _, tensor in tensors_in(batch) if tensor.ndim), 0)


def has_sequence(tensor: torch.Tensor) -> bool:
    return tensor.ndim > 1 and tensor.shape[1] > 1


def part_of(batch: Any, place: Coordinates) -> Any:
    """Views of the batch. A tensor of another length than the first, such as positions, keeps its rows."""
    rows = rows_of(batch)

    def own(tensor: torch.Tensor) -> torch.Tensor:
        has_rows, is_sequence = tensor.ndim and len(tensor) == rows, has_sequence(tensor)
        for axis, index in place:
            is_context = axis.role == Role.CONTEXT
            if axis.splits_batch and axis.size > 1 and (is_sequence if is_context else has_rows):
                tensor = tensor.chunk(axis.size, int(is_context))[index]
        return tensor

    return map_tensors(own, batch)
