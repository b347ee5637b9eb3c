"""Cut a batch into the parts that the ranks and their micro-batches get."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from autotest._models.mesh import Axis, Grid, Place, Role
from autotest._program.tree import leaves, map_leaves
from autotest._proxy.running import UsageError

_USUAL_PADDING = (-100, -1, 0)
_MOST_PADDINGS = 16


def map_tensors(function: Callable[[torch.Tensor], Any], batch: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, batch)


def tensors_in(nest: Any) -> list[tuple[str, torch.Tensor]]:
    """Each dense tensor, after its path."""
    return [
        (path, leaf)
        for path, leaf in leaves(nest)
        if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided
    ]


def call(model: Any, batch: Any) -> Any:
    if isinstance(batch, torch.Tensor):
        return model(batch)
    return model(**batch) if isinstance(batch, Mapping) else model(*batch)


def rows_of(batch: Any) -> int:
    """The batch's size, which is the length of its first tensor."""
    return next((len(leaf) for _, leaf in tensors_in(batch) if leaf.ndim), 0)


def _sharers(axis: Axis) -> str:
    if axis.role == Role.MICRO:
        return f"{axis.size} micro-batches"
    return f"the {axis.size} ranks of axis {axis.name}"


def check_divisible(batch: Any, place: Place) -> None:
    rows, whose = rows_of(batch), "the batch"
    for axis, _ in place:
        if axis.role == Role.CONTEXT:
            _check_sequences(batch, axis)
        elif axis.splits_batch and axis.size > 1:
            if not rows or rows % axis.size:
                raise UsageError(
                    f"check_model: {whose} has {rows or 'no'} rows, which {_sharers(axis)} cannot share "
                    "evenly; the mean of their means would not be the batch's mean"
                )
            rows, whose = rows // axis.size, "each rank's part of the batch"


def _check_sequences(batch: Any, axis: Axis) -> None:
    lengths = {path: leaf.shape[1] for path, leaf in tensors_in(batch) if _has_sequence(leaf)}
    if not lengths:
        raise UsageError(f"check_model: no input has a dimension 1 for axis {axis.name} to split")
    for path, length in lengths.items():
        if length % axis.size:
            raise UsageError(
                f"check_model: inputs{path} has length {length} on dimension 1, which {_sharers(axis)} "
                "cannot share evenly; context_parallel needs a length that divides"
            )


def _has_sequence(tensor: torch.Tensor) -> bool:
    return tensor.ndim > 1 and tensor.shape[1] > 1


def part_of(batch: Any, place: Place) -> Any:
    """Views of the batch. A tensor of another length than the first, such as positions, keeps its rows."""
    rows = rows_of(batch)

    def own(tensor: torch.Tensor) -> torch.Tensor:
        has_rows, has_sequence = tensor.ndim and len(tensor) == rows, _has_sequence(tensor)
        for axis, index in place:
            is_context = axis.role == Role.CONTEXT
            if axis.splits_batch and axis.size > 1 and (has_sequence if is_context else has_rows):
                tensor = tensor.chunk(axis.size, int(is_context))[index]
        return tensor

    return map_tensors(own, batch)


def token_counts(batch: Any, grid: Grid) -> Iterator[list[int]]:
    """Guesses at how many tokens of each piece count in the loss, where padding makes that number differ.

    Any input of whole numbers may be the labels or a mask, and the loss may skip the first position.
    """
    parts = [[leaf for _, leaf in tensors_in(part_of(batch, place))] for place in grid.places]
    for at, (_, whole) in enumerate(tensors_in(batch)):
        if not whole.ndim or whole.is_complex() or (whole.is_floating_point() and whole.frac().any()):
            continue
        last = whole[..., -1:].unique().tolist()[:_MOST_PADDINGS]
        for padding in dict.fromkeys([*_USUAL_PADDING, *last]):
            for first in range(min(whole.ndim, 2)):
                counts = [int((part[at][..., first:] != padding).sum()) for part in parts]
                if len(set(counts)) > 1:
                    yield counts
