"""A plain local tensor does not say how it is split. Find the wholes that the ranks' pieces may make."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from autotest import sbp as sbps
from autotest._compare.assembling.layouts import Stated
from autotest._core.findings import name_ranks
from autotest._oracle.tensors.assembly import fold, reduced, replica_groups, replicas
from autotest._recording.mesh import Axis, Grid, Role
from autotest.placement import Layout, Placement
from autotest.sbp import Sbp

Shape = tuple[int, ...]


@functools.cache
def _placement(*sizes: int) -> Placement:
    return Placement("cpu", torch.arange(math.prod(sizes)).view(sizes).tolist())


def _join(shards: list[torch.Tensor], sbp: Sbp) -> torch.Tensor:
    if sbp.stripes == 1:
        return torch.cat(shards, sbp.dim)
    return torch.cat([shard.unflatten(0, (sbp.stripes, -1)) for shard in shards], 1).flatten(0, 1)


def _reduced(terms: list[torch.Tensor], sbp: Sbp) -> torch.Tensor:
    return reduced(terms, sbp, len(terms) if sbp == sbps.partial_avg else 1)


@dataclass(frozen=True)
class Assembly:
    """One way to put the pieces of a grid together: an sbp for each of its axes."""

    grid: Grid
    sbp: tuple[Sbp, ...]

    @functools.cached_property
    def _layout(self) -> Layout:
        return Layout(_placement(*(axis.size for axis in self.grid.axes)), self.sbp)

    @functools.cached_property
    def _is_broadcast(self) -> bool:
        return all(sbp == sbps.broadcast for sbp in self.sbp)

    def along(self, kind: str) -> list[Axis]:
        pairs = zip(self.grid.axes, self.sbp, strict=True)
        return [axis for axis, sbp in pairs if sbp.kind == kind and axis.size > 1]

    def on(self, axis: Axis) -> Sbp:
        return self.sbp[self.grid.axes.index(axis)]

    def but(self, axes: Sequence[Axis], sbp: Sbp) -> "Assembly":
        return replace(self, sbp=tuple(sbp if axis in axes else self.on(axis) for axis in self.grid.axes))

    @property
    def without_sums(self) -> "Assembly":
        return self.but(self.along("partial"), sbps.broadcast)

    def wholes(self, pieces: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """One for each replica. `pieces` are in the order of the grid's cells."""
        if self._is_broadcast:
            return list(pieces)
        layout = self._layout
        return [
            fold(layout, "partial", terms, _reduced)
            for terms in replicas(layout, dict(enumerate(pieces)), _join)
        ]

    def holders(self, replica: int) -> set[int]:
        return {self.grid.cells[cells[replica]][0] for cells in replica_groups(self._layout).values()}

    def __str__(self) -> str:
        pairs = zip(self.grid.axes, self.sbp, strict=True)
        parts = [f"{axis.name}: {sbp}" for axis, sbp in pairs if axis.role != Role.COPIES]
        if not self.grid.is_full:
            parts.append(f"on {name_ranks(self.grid.ranks)}")
        return ", ".join(parts)


def stated_text(stated: Stated) -> str:
    return ", ".join(f"{axis}: {sbp}" for axis, sbp in stated.items())


def _joined_shape(shapes: Sequence[Shape], sbp: Sbp) -> Shape | None:
    if sbp.kind != "split":
        return shapes[0] if len(set(shapes)) == 1 else None
    dim = sbp.dim
    if not 0 <= dim < len(shapes[0]) or len({shape[:dim] + shape[dim + 1 :] for shape in shapes}) > 1:
        return None
    if sbp.stripes > 1 and any(shape[0] % sbp.stripes or shape[0] <= 0 for shape in shapes):
        return None
    return (*shapes[0][:dim], sum(shape[dim] for shape in shapes), *shapes[0][dim + 1 :])


def _options(axis: Axis, ndim: int, stated: Stated, sums: bool, rows: int) -> list[Sbp]:
    if axis.size == 1 or axis.role == Role.COPIES:
        return [sbps.broadcast]
    if (given := stated.get(axis.name)) is not None:
        return [sbps.split(given.dim + ndim) if given.dim < 0 else given]
    splits = [sbps.split(dim) for dim in range(ndim)]
    if axis.role >= Role.CONTEXT and rows > 1 and ndim:  # a split of the sequence, in flattened tokens
        splits.insert(axis.role == Role.MODEL, Sbp("split", 0, stripes=rows))
    if axis.role == Role.CONTEXT:
        splits.sort(key=lambda split: split.dim != 1)
    pending = [sbps.partial_sum, sbps.partial_avg] if sums else []
    return [sbps.broadcast, *splits, *pending]


def assemblies(
    grid: Grid,
    pieces: Sequence[torch.Tensor],
    shape: Sequence[int],
    stated: Stated | None = None,
    *,
    rows: int = 0,
    sums: bool = True,
    longer: bool = False,
) -> list[Assembly]:
    """The assemblies that make a whole of this shape, those without a pending sum first.

    `rows` is the size of the whole batch. With `longer`, the whole may be too long on one dimension.
    """
    shapes, given = tuple(tuple(piece.shape) for piece in pieces), tuple((stated or {}).items())
    found = _by_shapes(
        grid, shapes, tuple(shape), given, rows, sums and pieces[0].dtype != torch.bool, longer
    )
    if stated or pieces[0].is_floating_point():
        return list(found)
    return [assembly for assembly in found if sbps.partial_avg not in assembly.sbp]  # counts have no mean


@functools.lru_cache(maxsize=1024)
def _by_shapes(
    grid: Grid,
    pieces: tuple[Shape, ...],
    shape: Shape,
    stated: tuple[tuple[str, Sbp], ...],
    rows: int,
    sums: bool,
    longer: bool,
) -> list[Assembly]:
    rows //= math.prod(axis.size for axis in grid.axes if axis.role in (Role.DATA, Role.MICRO))

    def search(axes: Sequence[Axis], shapes: list[Shape]) -> Iterator[tuple[Sbp, ...]]:
        if any(sum(size > due for size, due in zip(own, shape, strict=True)) > longer for own in shapes):
            return
        if not axes:
            if all(size >= due for size, due in zip(shapes[0], shape, strict=True)):
                yield ()
            return
        count = axes[-1].size
        for sbp in _options(axes[-1], len(shape), dict(stated), sums, rows):
            groups = [_joined_shape(shapes[at : at + count], sbp) for at in range(0, len(shapes), count)]
            if None not in groups:
                yield from ((*outer, sbp) for outer in search(axes[:-1], [group or () for group in groups]))

    def oddness(assembly: Assembly) -> tuple[int, int]:
        """Where shapes alone must decide, a data axis splits dimension 0 and a context axis dimension 1."""
        odd = [axis for axis in assembly.along("split") if axis.splits_batch]
        odd = [axis for axis in odd if assembly.on(axis).dim != (axis.role == Role.CONTEXT)]
        return len(assembly.along("partial")), len(odd)

    if any(len(piece) != len(shape) for piece in pieces):
        return []
    return sorted((Assembly(grid, sbp) for sbp in search(grid.axes, list(pieces))), key=oddness)
