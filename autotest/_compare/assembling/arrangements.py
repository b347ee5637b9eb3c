"""Match the pieces of an activation with the plain tensor, also where they are in another order.

Experts see their tokens sorted and padded, and a fused projection has its columns interleaved. So where no
plain assembly fits, each slice of the plain tensor is looked for among the slices of the pieces.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from autotest._compare.assembling.assemblies import Assembly, assemblies
from autotest._compare.assembling.layouts import Stated
from autotest._recording.format import Pieces
from autotest._recording.mesh import Mesh

_MOST_PAIRS, _MOST_WORK = 1 << 25, 1 << 34  # of slices; and of their elements, in one search


def _as_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten(0, -2) if tensor.ndim > 1 else tensor[None]


@dataclass(frozen=True)
class Arrangement:
    """How the pieces of an observation make one tensor of the plain model."""

    assembly: Assembly
    calls: slice | None  # which of a rank's pieces belong to it; None pools the rows of all
    dim: int = 0
    order: torch.Tensor | None = None  # for each plain slice along `dim`, which of the joined ones it is
    leading: tuple[int, ...] = ()  # the plain shape of pooled rows

    def cells(self, pieces: Pieces) -> list[torch.Tensor]:
        if self.calls is None:
            return [torch.cat(list(map(_as_rows, pieces[rank]))) for rank, _ in self.assembly.grid.cells]
        return [pieces[rank][self.calls][micro_batch] for rank, micro_batch in self.assembly.grid.cells]

    def wholes(self, pieces: Pieces) -> list[torch.Tensor]:
        """One for each replica."""
        found = self.assembly.wholes(self.cells(pieces))
        if self.order is not None:
            found = [whole.index_select(self.dim, self.order) for whole in found]
        return found if self.calls is not None else [whole.view(*self.leading, -1) for whole in found]

    @property
    def is_reordered(self) -> bool:
        """Padding and another shape are no other order."""
        return self.order is not None and bool((self.order.diff() < 0).any())

    def __str__(self) -> str:
        what = "rows" if self.dim == 0 else f"dimension {self.dim}"
        return f"{self.assembly}, {what} in another order" if self.is_reordered else str(self.assembly)


@dataclass(frozen=True)
class Search:
    """The search for one call's tensor in the pieces of all calls."""

    mesh: Mesh
    pieces: Pieces
    call: int
    calls: int  # on the plain side
    rows: int  # of the batch

    def exact(
        self, shape: torch.Size, stated: Stated | None = None, sums: bool = True, longer: bool = False
    ) -> list[Arrangement]:
        """Those in which the pieces are only joined, and added up."""
        counts = {len(own) for own in self.pieces.values()}
        if len(counts) != 1 or (count := counts.pop()) % self.calls:
            return []
        grid, calls = self.mesh.grid(self.pieces, count // self.calls), slice(self.call, None, self.calls)
        cells = [self.pieces[rank][calls][micro_batch] for rank, micro_batch in grid.cells]
        found = assemblies(grid, cells, shape, stated, rows=self.rows, sums=sums, longer=longer)
        return [Arrangement(assembly, calls) for assembly in found]

    def reordered(self, value: torch.Tensor, tolerance: float) -> Iterator[Arrangement]:
        """Those that take the nearest slice for each of `value`.

        Any slice that is left over must be padding, or within `tolerance` of one of `value`.
        """
        if value.ndim < 2 or not value.is_floating_point() or not value.numel():
            return
        for joined in self.exact(value.shape, sums=False, longer=True):
            if any(sbp.stripes > 1 for sbp in joined.assembly.sbp):
                continue
            whole = joined.wholes(self.pieces)[0]
            longer = [dim for dim in range(value.ndim) if whole.shape[dim] > value.shape[dim]]
            for dim in longer or range(value.ndim):
                if (order := _nearest(value, whole, dim, tolerance)) is not None:
                    yield replace(joined, dim=dim, order=order)
        yield from self._pooled(value, tolerance if self.calls == 1 else float("inf"))

    def _pooled(self, value: torch.Tensor, tolerance: float) -> Iterator[Arrangement]:
        """For a module that runs once for each expert, or that sees its tokens in another shape."""
        for own in self.pieces.values():
            if any(not 0 < piece.ndim <= value.ndim or piece.shape[-1] != own[0].shape[-1] for piece in own):
                return
        grid, rows = self.mesh.grid(self.pieces), _as_rows(value)
        cells = [torch.cat(list(map(_as_rows, self.pieces[rank]))) for rank, _ in grid.cells]
        for assembly in assemblies(grid, cells, rows.shape, sums=False, longer=True):
            whole = assembly.wholes(cells)[0]
            if whole.shape[1] == rows.shape[1] and (order := _nearest(rows, whole, 0, tolerance)) is not None:
                yield Arrangement(assembly, None, 0, order, tuple(value.shape[:-1]))


def _nearest(value: torch.Tensor, whole: torch.Tensor, dim: int, tolerance: float) -> torch.Tensor | None:
    wanted, offered = (side.movedim(dim, 0).flatten(1) for side in (value, whole))
    pairs, width = len(wanted) * len(offered), wanted.shape[1]
    # Among many single numbers, one is always near.
    if width < 2 or len(offered) < 2 or pairs > _MOST_PAIRS or pairs * width > _MOST_WORK:
        return None
    wanted, offered = (side.double().nan_to_num(0, 0, 0) for side in (wanted, offered))
    distances = torch.cdist(wanted, offered)
    order = distances.argmin(1)
    is_stray = (offered - wanted[distances.argmin(0)]).abs().amax(1) > tolerance
    strays = offered[is_stray.index_fill_(0, order, False)]
    strays = strays[(strays != strays[:, :1]).any(1)]  # padding is constant, or the same slice many times
    return order if not len(strays) or (len(strays) > 1 and bool((strays == strays[0]).all())) else None


def resembles(actual: torch.Tensor, value: torch.Tensor) -> bool:
    """Whether it is roughly a multiple of `value`, element for element, and so lies in the right order."""
    if not value.is_floating_point() or value.ndim < 2:
        return False
    one, two = (_as_rows(side).double().nan_to_num(0, 0, 0) for side in (actual, value))
    if len(two) > 1:  # what all rows share says nothing about their order
        one, two = one - one.mean(0), two - two.mean(0)
    return abs(float((one * two).sum())) >= 0.85 * float(one.norm() * two.norm()) > 0
