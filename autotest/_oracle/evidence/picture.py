"""A wrong tensor as plain data of bounded size: who holds what, and which elements are wrong.

`docs/reports.md` has the fields. Numbers are text, as strict JSON has no NaN and loses digits of an int64.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from autotest._oracle.evidence.outline import outline
from autotest._oracle.evidence.problems import show, worst_element
from autotest._oracle.tensors.assembly import replica_groups
from autotest._oracle.tensors.closeness import same_elements
from autotest._oracle.tensors.difference import Difference
from autotest._program.replay import dtype_name, shard
from autotest.placement import Layout, members
from autotest.targets.protocol import Piece

Picture = dict[str, Any]
_MOST_COPIES = 8  # ranks whose own values are kept


def picture_of_difference(diff: Difference, pieces: Mapping[int, Piece]) -> Picture:
    """A picture of wrong elements. `pieces` adds the ranks' own values, where those are not just shards."""
    actual, layout = diff.actual.value, diff.actual.layout
    picture = _marked(actual.dtype, layout, diff.wrong, worst_element(diff))
    picture["expected"], picture["actual"] = (_texts(tensor, picture) for tensor in (diff.expected, actual))
    if _well_formed(pieces, actual.shape, layout) and (layout.pending or _apart(pieces).any()):
        _add_copies(picture, pieces)
    return picture


def picture_of_pieces(kind: str, pieces: Mapping[int, Piece], expected: torch.Tensor) -> Picture:
    """A picture of a tensor that could not be put together, or that is wrong as a whole."""
    first = next(iter(pieces.values()))
    layout, shape = first.layout, tuple(expected.shape)
    if not _well_formed(pieces, shape, layout):
        picture = _frame(shape, first.dtype, layout, ())
        picture["declared_shape"] = list(next((p.shape for p in pieces.values() if p.shape != shape), shape))
        for entry in picture["ranks"]:
            piece = pieces.get(entry["rank"])
            entry["actual_shape"] = None if piece is None else list(piece.local.shape)
        return picture
    picture = _frame(shape, first.dtype, layout, ())
    if kind in ("replica", "gradient") and (apart := _apart(pieces)).any():
        picture = _marked(first.dtype, layout, apart, tuple(apart.nonzero()[0].tolist()))
    if kind != "random":  # its reference is only the target's own sample
        picture["expected"] = _texts(expected, picture)
    _add_copies(picture, pieces)
    return picture


def _frame(shape: Sequence[int], dtype: torch.dtype, layout: Layout, centre: Sequence[int]) -> Picture:
    return {"dtype": dtype_name(dtype), **outline(shape, layout, centre)}


def _marked(dtype: torch.dtype, layout: Layout, wrong: torch.Tensor, worst: tuple[int, ...]) -> Picture:
    picture = _frame(wrong.shape, dtype, layout, worst)
    picture["wrong"] = [number for number, at in enumerate(_positions(picture)) if wrong[at]]
    return picture | {"wrong_count": int(wrong.sum()), "worst": list(worst)}


def _positions(picture: Picture) -> list[tuple[int, ...]]:
    return list(itertools.product(*(range(*span) for span in picture["window"])))


def _text(element: torch.Tensor) -> str:
    try:
        return show(element.detach())
    except TypeError:  # a dtype that NumPy lacks
        return str(element.item())


def _texts(tensor: torch.Tensor, picture: Picture) -> list[str]:
    return [_text(tensor[at]) for at in _positions(picture)]


def _well_formed(pieces: Mapping[int, Piece], shape: Sequence[int], layout: Layout) -> bool:
    return layout.fits(shape) and all(
        (piece := pieces.get(rank)) is not None
        and (piece.shape, piece.layout) == (tuple(shape), layout)
        and tuple(piece.local.shape) == tuple(map(len, layout.indices(shape, rank)))
        for rank in members(layout.placement)
    )


def _apart(pieces: Mapping[int, Piece]) -> torch.Tensor:
    """The elements on which replicas disagree."""
    first = next(iter(pieces.values()))
    count = math.prod(first.shape)
    numbers, apart = torch.arange(count).view(first.shape), torch.zeros(count, dtype=torch.bool)
    for one, *others in replica_groups(first.layout).values():
        held = shard(numbers, first.layout.indices(first.shape, one))
        for other in others:
            if pieces[one].local.dtype == pieces[other].local.dtype:
                apart[held[~same_elements(pieces[one].local, pieces[other].local)]] = True
    return apart.view(first.shape)


def _add_copies(picture: Picture, pieces: Mapping[int, Piece]) -> None:
    """Each rank's own values in the window, with None where it holds none."""
    for entry in picture["ranks"][:_MOST_COPIES]:
        piece = pieces[entry["rank"]]
        held = piece.layout.indices(piece.shape, entry["rank"])
        entry["values"] = [
            _text(piece.local[tuple(dim.index(position) for position, dim in zip(at, held, strict=True))])
            if all(position in dim for position, dim in zip(at, held, strict=True))
            else None
            for at in _positions(picture)
        ]
