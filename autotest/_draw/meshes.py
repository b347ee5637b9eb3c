"""The meshes that a run's ranks can form, and drawing one."""

import math
from functools import cache
from typing import Any

import numpy as np

from autotest._core.world import world
from autotest._draw.choices import Choices, Kind
from autotest.placement import Placement, members, mesh_shape


def _grids(size: int) -> list[Any]:
    """All ranks on two axes, and on three, where their number factors."""
    ranks, grids = np.arange(size), list[Any]()
    if rows := next((k for k in range(2, size) if size % k == 0), None):
        grids.append(ranks.reshape(rows, -1))
    if size % 4 == 0 and size >= 8:
        grids.append(ranks.reshape(2, 2, -1))
    return grids


def _slices(size: int) -> list[tuple[Any, tuple[int, ...], Any]]:
    """Each grid with the axes that a slice keeps, and the ranks of the slice that has rank 0."""
    grids = _grids(size)
    return [(grid, (0,), grid[:, 0]) if grid.ndim == 2 else (grid, (0, 2), grid[:, 0]) for grid in grids]


def larger_mesh_of(placement: Placement) -> tuple[list[Any], tuple[str, ...], tuple[str, ...]] | None:
    """The ranks of the mesh that this one is a slice of, the names of its axes, and those that are kept."""
    for grid, kept, sliced in _slices(world.size):
        if sliced.tolist() == placement.ranks:
            names = tuple("xyz"[: grid.ndim])
            return grid.tolist(), names, tuple(names[at] for at in kept)
    return None


def can_nest(placement: Placement) -> bool:
    """Whether the mesh has room for a layout that is about two axes together."""
    return sum(size > 1 for size in mesh_shape(placement)) > 1


@cache
def _placements(size: int, device: str, pinned: tuple[int, ...] | None) -> tuple[Placement, ...]:
    ranks, grids = np.arange(size), _grids(size)
    if pinned:
        return (Placement(device, ranks.reshape(pinned)),)
    meshes: list[Any] = [ranks, *grids]
    meshes += [ranks[:2]] * (size > 2) + [ranks[1:]] * (size > 1)
    meshes += [ranks.reshape(1, -1), ranks.reshape(-1, 1)] * (size > 2)
    # The ranks are permuted, but still rise along each axis. DTensor's groups get any other order wrong.
    meshes += [ranks.reshape(grid.shape[::-1]).T for grid in grids[:1]]
    meshes += [sliced for _, _, sliced in _slices(size)]
    # These are for findings to shrink to.
    meshes += [ranks[:3]] * (size > 3) + ([ranks[:4].reshape(2, 2)] if size > 4 else [])
    return tuple(dict.fromkeys(Placement(device, mesh) for mesh in meshes))


def placements() -> tuple[Placement, ...]:
    """The first has all ranks. It is the only one if the run pins its mesh."""
    return _placements(world.size, world.device, world.mesh)


def ranks_needed(placement: Placement) -> int:
    """How many ranks a program on this mesh alone has to start."""
    return world.size if larger_mesh_of(placement) else max(members(placement)) + 1


@cache
def _drawable(options: tuple[Placement, ...]) -> list[Placement]:
    """Smallest first. One rank alone distributes nothing, so a case is not spent on it."""
    usable = [each for each in options if len(members(each)) >= min(2, world.size)]
    return sorted(
        usable, key=lambda each: (ranks_needed(each), 0 not in members(each), len(mesh_shape(each)))
    )


def drawable_placements() -> list[Placement]:
    """In the order of the choice named `mesh`."""
    return _drawable(placements())


def _weight(placement: Placement) -> int:
    shape = mesh_shape(placement)
    is_usual = math.prod(shape) == world.size and (len(shape) == 1 or min(shape) > 1)
    return (6 if list(members(placement)) == sorted(members(placement)) else 2) if is_usual else 1


def draw_placement(choices: Choices, axes: int | None = None) -> Placement:
    """Draw a placement, with that many mesh axes if the world has such a one."""
    options = drawable_placements()
    options = [each for each in options if len(mesh_shape(each)) == axes] or options
    everyone = placements()[0]

    def aimed() -> int:
        for number, option in enumerate(options):
            if mesh_shape(option) == (choices.aim.hollow_on,):
                return number
        if choices.aim.plain_mesh and everyone in options:
            return options.index(everyone)
        # A case that aims at two axes together must have them.
        needs_axes = choices.aim.nesting is not None
        weights = [_weight(each) * (1 + 9 * (needs_axes and can_nest(each))) for each in options]
        return choices.rng.choices(range(len(options)), weights)[0]

    return options[choices.pick("mesh", Kind.MESH, len(options), aimed)]
