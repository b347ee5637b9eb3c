"""The indices that a rank has of a DTensor."""

import functools
from typing import Any

import torch

from autotest._recording.script.events import Runs


def _runs(indices: list[int]) -> Runs:
    runs: list[tuple[int, int]] = []
    for index in indices:
        if runs and runs[-1][1] == index:
            runs[-1] = runs[-1][0], index + 1
        else:
            runs.append((index, index + 1))
    return tuple(runs)


@functools.lru_cache(maxsize=4096)
def _layout(mesh: Any, placements: tuple[Any, ...], shape: tuple[int, ...]) -> dict[str, Any]:
    """Each placement cuts a tensor of indices, so that stripes and uneven shards come out as DTensor's."""
    box, coordinate = [], mesh.get_coordinate()
    for dim, size in enumerate(shape):
        indices = torch.arange(size if coordinate is not None else 0, device="cpu")
        indices = indices.view([-1 if other == dim else 1 for other in range(len(shape))])
        for axis, placement in enumerate(placements if coordinate is not None else ()):
            if getattr(placement, "dim", None) == dim:
                indices = placement._split_tensor(indices, mesh.size(axis), with_padding=False)[0][
                    coordinate[axis]
                ]
        box.append(_runs(indices.flatten().tolist()))
    is_whole = all(runs == ((0, size),) for runs, size in zip(box, shape, strict=True))
    peers = tuple(sorted(mesh.mesh.flatten().tolist()))
    term = tuple(at for at, own in zip(coordinate or (), placements, strict=False) if own.is_partial())
    return {"shape": shape, "box": None if is_whole else tuple(box), "term": term, "peers": peers}


def layout_of(tensor: Any) -> dict[str, Any]:
    return _layout(tensor.device_mesh, tuple(tensor.placements), tuple(tensor.shape))
