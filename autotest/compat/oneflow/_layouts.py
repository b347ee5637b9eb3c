"""Placements and sbps, with the attributes and the lists that OneFlow's tests expect."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

import autotest
from autotest._core.device_types import CUDA
from autotest._core.world import world
from autotest._draw.generators import Generator, resolve
from autotest.placement import Placement, members, mesh_shape
from autotest.sbp import Sbp, broadcast, partial_sum, split


class Ranks(list[Any]):
    """Tests use `placement.ranks` as an array, and the engine as a nested list."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(np.array(self), name)

    def __contains__(self, rank: object) -> bool:
        return rank in np.array(self)


class FlowPlacement(Placement):
    """`flow.placement`."""

    @property
    def ranks(self) -> Ranks:
        return Ranks(super().ranks)

    @classmethod
    def all(cls, type: str) -> "FlowPlacement":
        return cls(type, range(world.size))


class CallableSbp(Sbp):
    """Tests write both `flow.sbp.broadcast` and `flow.sbp.broadcast()`."""

    def __call__(self) -> Sbp:
        return Sbp(**vars(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sbp) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self())


class Listing(list[Any]):
    """In OneFlow these lists are generators."""

    def value(self) -> "Listing":
        return self


class _Pick(Generator):
    """One of a list. It can be indexed, and asked for attributes, before `.value()`."""

    def __init__(self, options: Listing, label: str) -> None:
        if not options:
            raise ValueError(f"{label}: the arguments leave nothing to choose from")
        drawn = autotest.oneof(*options)
        super().__init__(lambda *_: drawn.value(), label)

    def __len__(self) -> int:
        return len(self.value())

    def __getitem__(self, key: Any) -> Any:
        return self.value()[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.value())


def _placements(device: str) -> Listing:
    """OneFlow's tests take it for granted that every rank holds a part of each tensor."""
    whole = (
        placement
        for placement in autotest.all_placement()
        if list(members(placement)) == list(range(world.size))
    )
    whole = (placement for at, placement in enumerate(whole) if not at or min(mesh_shape(placement)) > 1)
    return Listing(FlowPlacement(device, placement.ranks) for placement in whole)


def all_placement() -> Listing:
    """All ranks in a row, and in an N-D mesh where they factor, on the run's device."""
    return _placements(world.device)


def all_cpu_placement() -> Listing:
    return _placements("cpu")


def all_cuda_placement() -> Listing:
    return _placements(CUDA)


def random_placement() -> Generator:
    return _Pick(all_placement(), "random_placement()")


def random_cpu_placement() -> Generator:
    return _Pick(all_cpu_placement(), "random_cpu_placement()")


def random_gpu_placement() -> Generator:
    return _Pick(all_cuda_placement(), "random_gpu_placement()")


def all_sbp(
    placement: Any = None,
    dim: int = 1,
    max_dim: Any = 0,
    except_split: bool = False,
    except_broadcast: bool = False,
    except_partial_sum: bool = False,
    valid_split_axis: Any = None,
) -> Listing:
    """Splits below `max_dim`, broadcast and partial sum for each mesh axis; with `max_dim=0`, broadcast only.

    `dim` is the number of mesh axes, and counts only without a `placement`.
    """
    placement, max_dim, valid = resolve(placement), resolve(max_dim, int), resolve(valid_split_axis, int)
    if not isinstance(placement, Placement | None):
        raise TypeError(f"all_sbp: placement must be a flow.placement, got {placement!r}")
    if not isinstance(max_dim, int | np.integer) or max_dim < 0:
        raise ValueError(f"all_sbp: max_dim must be a whole number, 0 or more, got max_dim={max_dim!r}")
    kinds = [broadcast]
    if max_dim:
        allowed = range(max_dim) if valid is None else [valid] if np.isscalar(valid) else list(valid)
        kinds = [split(axis) for axis in range(max_dim) if axis in allowed and not except_split]
        if not except_broadcast:
            kinds.append(broadcast)
        if not except_partial_sum:
            kinds.append(partial_sum)
    return Listing(itertools.product(kinds, repeat=dim if placement is None else len(mesh_shape(placement))))


def random_sbp(*args: Any, **options: Any) -> Generator:
    """One of `all_sbp`, which takes the same arguments."""
    return _Pick(all_sbp(*args, **options), "random_sbp()")
