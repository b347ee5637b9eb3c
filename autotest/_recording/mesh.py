"""The axes of a model's mesh, and the grid in which the pieces of one tensor lie."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

COPIES = "copies"  # the axis of ranks that a mesh smaller than the world leaves over


class Role(IntEnum):
    """What an axis is for. Where several split one dimension, they do so in this order."""

    COPIES = 0
    DATA = 1
    MICRO = 2  # no axis of the mesh: the micro-batches that one rank runs in turn
    CONTEXT = 3
    MODEL = 4


@dataclass(frozen=True)
class Axis:
    """One axis of the mesh."""

    name: str
    size: int
    role: Role = Role.MODEL

    @property
    def splits_batch(self) -> bool:
        return self.role in (Role.DATA, Role.MICRO, Role.CONTEXT)


Coordinates = list[tuple[Axis, int]]  # an index on each axis, in the order of their roles


def micro_axis(count: int) -> Axis:
    return Axis("micro-batches", count, Role.MICRO)


@dataclass(frozen=True)
class Grid:
    """The pieces of one tensor, arranged along the axes. It may cover only some of the ranks."""

    axes: tuple[Axis, ...]
    cells: tuple[tuple[int, int], ...]  # the rank and the micro-batch of each piece, in row-major order
    is_full: bool

    @property
    def ranks(self) -> list[int]:
        return sorted({rank for rank, _ in self.cells})

    @property
    def places(self) -> list[Coordinates]:
        every = itertools.product(*(range(axis.size) for axis in self.axes))
        return [list(zip(self.axes, indices, strict=True)) for indices in every]


class Mesh:
    """All ranks of the run, in row-major order along `axes`."""

    def __init__(self, axes: Sequence[Axis]) -> None:
        self.axes = tuple(axes)
        self.size = math.prod(axis.size for axis in axes)
        self._indices = list(itertools.product(*(range(axis.size) for axis in axes)))
        self._grids: dict[tuple[tuple[int, ...], int], Grid] = {}

    @property
    def sizes(self) -> dict[str, int]:
        """The user's own axes."""
        return {axis.name: axis.size for axis in self.axes if axis.role != Role.COPIES}

    @property
    def batch_axes(self) -> list[Axis]:
        return [axis for axis in self.axes if axis.splits_batch and axis.size > 1]

    def place(self, rank: int, micro_batch: int = 0, micro_batches: int = 1) -> Coordinates:
        own = [*zip(self.axes, self._indices[rank], strict=True), (micro_axis(micro_batches), micro_batch)]
        return sorted(own, key=lambda entry: entry[0].role)

    def grid(self, ranks: Collection[int], micro_batches: int = 1) -> Grid:
        """An axis on which only one rank has the tensor, as that of a pipeline, is left out."""
        key = tuple(sorted(ranks)), micro_batches
        if key not in self._grids:
            self._grids[key] = self._grid(*key)
        return self._grids[key]

    def _grid(self, ranks: Sequence[int], micro_batches: int) -> Grid:
        cells = list(itertools.product(ranks, range(micro_batches)))
        micro = [micro_axis(micro_batches)] if micro_batches > 1 else []
        counts = [len({self._indices[rank][at] for rank in ranks}) for at in range(len(self.axes))]
        if math.prod(counts) != len(ranks):
            return Grid((Axis("ranks", len(ranks)), *micro), tuple(cells), False)
        kept = [
            replace(axis, size=count)
            for axis, count in zip(self.axes, counts, strict=True)
            if count > 1 or axis.size == 1
        ]
        cells.sort(key=lambda cell: [index for _, index in self.place(cell[0], cell[1], micro_batches)])
        axes = sorted([*kept, *micro], key=lambda axis: axis.role) or [Axis(COPIES, 1, Role.COPIES)]
        return Grid(tuple(axes), tuple(cells), len(ranks) == self.size)


ONE_RANK = Mesh([Axis(COPIES, 1, Role.COPIES)])
