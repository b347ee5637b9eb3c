"""Batches as tensors by their paths: join them, split them, and tell whether they hold the same numbers."""

from collections.abc import Mapping, Sequence

import torch

from autotest._recording.script.events import Value
from autotest._recording.script.store import Store

Tensors = Mapping[str, torch.Tensor]  # by path


def loaded(values: Sequence[Value], store: Store) -> Tensors:
    return {value.path: store.get(value.seen.file) for value in values if value.seen and value.seen.file}


def _is_shared(batches: Sequence[Tensors], path: str) -> bool:
    return all(path in batch and torch.equal(batch[path], batches[0][path]) for batch in batches)


def _is_packed(batches: Sequence[Tensors], dim: int = 0) -> bool:
    """Whether samples of several sizes lie end to end, with offsets or edges that point into them."""
    paths = [path for path in batches[0] if len(batches) == 1 or not _is_shared(batches, path)]
    for batch in batches:
        tensors = [batch[path] for path in paths if path in batch and batch[path].ndim > dim]
        lengths = {own.shape[dim] for own in tensors} - {1}
        if len(lengths) > 1 and not all(own.is_floating_point() for own in tensors):
            return True
    return False


def joined_part(batches: Sequence[Tensors], part: int, parts: int, dim: int = 0) -> Tensors:
    """A tensor without a row for each sample is left out, unless all batches have the same.

    Nothing is joined of batches that are packed or have several lengths, since a part would not fit the rest.
    """
    if len(batches) == parts == 1:
        return batches[0]
    if len(batches) > 1 and _is_packed(batches, dim):
        return {}
    joined = {}
    rows = [
        max((own.shape[dim] for own in batch.values() if own.ndim > dim + 1), default=None)
        for batch in batches
    ]
    for path in batches[0]:
        tensors = [batch[path] for batch in batches if path in batch]
        has_rows = all(
            own.ndim > dim and count in (None, own.shape[dim])
            for own, count in zip(tensors, rows, strict=False)
        )
        shapes = {own.shape[:dim] + own.shape[dim + 1 :] for own in tensors}
        if has_rows and len(shapes) > 1:
            return {}
        if has_rows:
            joined[path] = torch.cat(tensors, dim).tensor_split(parts, dim)[part]
        elif len(batches) > 1 and _is_shared(batches, path):
            joined[path] = tensors[0]
    return joined


def _elements(batches: Sequence[Tensors], path: str) -> torch.Tensor:
    return torch.cat([batch[path].flatten().double() for batch in batches if path in batch])


def _is_same_but_for_padding(one: torch.Tensor, two: torch.Tensor) -> bool:
    """Whether they have each number equally often, apart from a single one."""
    numbers, places = torch.cat([one, two]).unique(return_inverse=True)
    counts = [own.bincount(minlength=len(numbers)) for own in places.split([len(one), len(two)])]
    return int((counts[0] != counts[1]).sum()) <= (len(numbers) > 2)


def has_same_elements(theirs: Sequence[Tensors], ours: Sequence[Tensors]) -> bool:
    """For batches whose rows are no samples: they are packed, split along the sequence, or have time first.

    The largest tensor decides, and one of floats before any other, since offsets and edges go by the order.
    """
    paths = []
    for batches in (theirs, ours):
        sizes = {path: (own.is_floating_point(), own.numel()) for path, own in batches[0].items()}
        is_packed = _is_packed(batches)
        paths.append(max(sizes, key=lambda path: sizes[path] if is_packed else sizes[path][1]))
    shapes = [
        {batch[path].shape[1:] for batch in batches if path in batch}
        for batches, path in zip((theirs, ours), paths, strict=True)
    ]
    if shapes[0] == shapes[1] and not _is_packed(theirs):
        return False
    return _is_same_but_for_padding(_elements(theirs, paths[0]), _elements(ours, paths[1]))
