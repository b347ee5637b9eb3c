"""Which ranks hold a tensor, and which of its elements each of them holds."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, TypeVar

import numpy as np

from autotest._core.device_types import is_device_type
from autotest._core.world import world
from autotest.sbp import Sbp, broadcast, partial_avg, partial_sum

__all__ = ["Layout", "Placement"]

Part = TypeVar("Part")


class Placement:
    """A device type and a mesh of ranks, such as `Placement("cpu", ranks=[[0, 1], [2, 3]])`."""

    def __init__(self, type: str, ranks: Any) -> None:
        if not (isinstance(type, str) and (type == world.device or is_device_type(type))):
            raise ValueError(f"Placement: type must be 'cpu' or another device type of torch, got {type!r}")
        mesh = np.array(ranks, dtype=object)
        members = mesh.reshape(-1).tolist()
        whole = all(isinstance(rank, int | np.integer) and not isinstance(rank, bool) for rank in members)
        if not (mesh.ndim and members and whole and min(members) >= 0):
            raise ValueError(
                f"Placement: ranks must be a non-empty, rectangular list of integers from 0 up, got {ranks!r}"
            )
        if len(set(members)) != len(members):
            raise ValueError(f"Placement: ranks names a rank twice, got {ranks!r}")
        self.type = type
        self._shape: tuple[int, ...] = mesh.shape
        self._coordinates = dict(
            zip(map(int, members), itertools.product(*map(range, mesh.shape)), strict=True)
        )
        self._key = (type, self._shape, tuple(self._coordinates))

    @property
    def ranks(self) -> list[Any]:
        return np.reshape(self._key[2], self._shape).tolist()

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Placement) and self._key == other._key)

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"Placement({self.type!r}, ranks={self.ranks})"


def mesh_shape(placement: Placement) -> tuple[int, ...]:
    return placement._shape


def members(placement: Placement) -> dict[int, tuple[int, ...]]:
    """The placement's ranks, each with its coordinate in the mesh."""
    return placement._coordinates


def chunk(items: Sequence[Part], count: int, index: int) -> Sequence[Part]:
    """One of `count` chunks, sized as by `torch.chunk`: 5 items in 4 chunks are 2, 2, 1, 0."""
    size = -(-len(items) // count)
    return items[index * size : (index + 1) * size]


def balanced_chunk(items: Sequence[Part], count: int, index: int) -> Sequence[Part]:
    """One of `count` chunks, sized as by `torch.tensor_split`: 5 items in 4 chunks are 2, 1, 1, 1."""
    size, rest = divmod(len(items), count)
    return items[index * size + min(index, rest) : (index + 1) * size + min(index + 1, rest)]


def split_class(size: int, count: int) -> str:
    """Whether `size` elements split among `count` ranks into even, uneven or some empty shards."""
    if not chunk(range(size), count, count - 1):
        return "empty"
    return "uneven" if size % count else "even"


@dataclass(frozen=True)
class Layout:
    """A placement with one sbp for each mesh axis."""

    placement: Placement
    sbp: tuple[Sbp, ...]
    balanced: bool = False  # the target sizes shards by `balanced_chunk`

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.placement, self.sbp, self.balanced))

    @classmethod
    def broadcast(cls, placement: Placement) -> "Layout":
        return cls(placement, (broadcast,) * len(mesh_shape(placement)))

    def indices(self, shape: Sequence[int], rank: int) -> list[Sequence[int]]:
        """For each dimension, the positions that `rank` holds."""
        held: list[Sequence[int]] = [range(size) for size in shape]
        for sbp, count, at in zip(
            self.sbp, mesh_shape(self.placement), members(self.placement)[rank], strict=True
        ):
            if sbp.kind == "split" and sbp.stripes == 1:
                held[sbp.dim] = (balanced_chunk if self.balanced else chunk)(held[sbp.dim], count, at)
            elif sbp.kind == "split":
                stripes = (chunk(held[sbp.dim], sbp.stripes, i) for i in range(sbp.stripes))
                held[sbp.dim] = [position for stripe in stripes for position in chunk(stripe, count, at)]
        return held

    def fits(self, shape: Sequence[int]) -> bool:
        return all(0 <= sbp.dim < len(shape) for sbp in self.sbp if sbp.kind == "split")

    def index_along(self, kind: str, rank: int) -> int:
        """The rank's position among the mesh axes of one kind: which shard, term or replica it holds."""
        index = 0
        for sbp, count, at in zip(
            self.sbp, mesh_shape(self.placement), members(self.placement)[rank], strict=True
        ):
            if sbp.kind == kind:
                index = index * count + at
        return index

    def count_along(self, kind: str) -> int:
        axes = zip(self.sbp, mesh_shape(self.placement), strict=True)
        return math.prod(count for sbp, count in axes if sbp.kind == kind)

    @cached_property
    def pending(self) -> Sbp | None:
        """The reduction that the ranks' terms still wait for."""
        for sbp in self.sbp:
            if sbp.kind == "partial":
                return sbp
        return None

    @cached_property
    def divisor(self) -> int | None:
        """What the sum of the terms is divided by, if each pending reduction is a sum or a mean."""
        axes = [
            axis
            for axis in zip(self.sbp, mesh_shape(self.placement), strict=True)
            if axis[0].kind == "partial"
        ]
        if axes and all(sbp in (partial_sum, partial_avg) for sbp, _ in axes):
            return math.prod(count for sbp, count in axes if sbp == partial_avg)
        return None

    def classes(self, shape: Sequence[int]) -> set[str]:
        """Which of even, uneven, empty, striped, partial and broadcast apply to a tensor of this shape."""
        found: set[str] = {sbp.kind for sbp in self.sbp if sbp.kind != "split"}
        found |= {"striped" for sbp in self.sbp if sbp.stripes > 1}
        if self.fits(shape):
            held = [self.indices(shape, rank) for rank in members(self.placement)]
            for dim in {sbp.dim for sbp in self.sbp if sbp.kind == "split"}:
                sizes = {len(positions[dim]) for positions in held}
                found.add("empty" if 0 in sizes else "uneven" if len(sizes) > 1 else "even")
        return found


@lru_cache(maxsize=4096)
def shared_layout(placement: Placement, sbp: tuple[Sbp, ...]) -> Layout:
    """One object for equal layouts. A case looks its layouts up many times, and identity is quick to tell."""
    return Layout(placement, sbp)


@dataclass(frozen=True)
class Share:
    """What one rank holds of a tensor in a layout."""

    indices: list[Sequence[int]]
    shape: tuple[int, ...]
    shard: int
    term: int
    is_replicated: bool


@lru_cache(maxsize=1024)
def share_of(layout: Layout, shape: tuple[int, ...], rank: int) -> Share | None:
    """None if the rank is outside the placement, or the layout does not fit."""
    if rank not in members(layout.placement) or not layout.fits(shape):
        return None
    indices = layout.indices(shape, rank)
    shard, term = layout.index_along("split", rank), layout.index_along("partial", rank)
    return Share(indices, tuple(map(len, indices)), shard, term, layout.count_along("broadcast") > 1)
