"""Find a weight's rows, columns or elements among other weights.

With one seed, two runs start with the same numbers.
"""

import functools
from collections.abc import Sequence

import torch

from autotest._runs.comparing.wholes import Segment, Unit, lines

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SAMPLED = 64  # elements of each line
_WAYS = (("rows", "rows"), ("columns", "columns"), ("columns", "rows"), ("rows", "columns"))
_MOST_STARTS = 64


def _length(shape: Sequence[int], way: str) -> int:
    """Of one line."""
    return lines(torch.empty(tuple(shape), device="meta"), way).shape[1]


def _hashes(tensor: torch.Tensor, way: str) -> torch.Tensor:
    table = lines(tensor.contiguous(), way)
    sample = table[:, :: table.shape[1] // _SAMPLED + 1].contiguous().view(_BITS[tensor.element_size()])
    multipliers = torch.randint(1 << 62, (sample.shape[1],), generator=torch.Generator().manual_seed(0)) | 1
    return (sample * multipliers).sum(1)


@functools.lru_cache(maxsize=4096)
def _unit_hashes(unit: Unit, way: str) -> torch.Tensor:
    return _hashes(unit.initial(), way)


def _common_lines(unit: Unit, own: torch.Tensor, ways: tuple[str, str]) -> Segment | None:
    """Lines that occur twice, as rows of padding do, lie beside their neighbours."""
    theirs = _unit_hashes(unit, ways[0])
    values, inverse, counts = own.unique(return_inverse=True, return_counts=True)
    where = torch.searchsorted(values, theirs).clamp(max=len(values) - 1)
    is_single = (values[where] == theirs) & (counts[where] == 1)
    if int(is_single.sum()) * 2 < min(len(own), len(theirs)) // 8 + 1:
        return None
    targets = (
        torch.empty_like(values).scatter_(0, inverse, torch.arange(len(own)))[where].where(is_single, -1)
    )
    for order in (range(1, len(theirs)), range(len(theirs) - 2, -1, -1)) if not is_single.all() else ():
        found, wanted, offered = targets.tolist(), own.tolist(), theirs.tolist()
        for at in order:
            beside = found[at - order.step] + order.step
            if (
                found[at] < 0 <= found[at - order.step]
                and 0 <= beside < len(wanted)
                and wanted[beside] == offered[at]
            ):
                found[at] = beside
        targets = torch.tensor(found)
    source = (targets >= 0).nonzero().flatten()
    if len(unit.piece.shape) == 1 and int((targets[source].diff() != 1).sum()) * 4 > len(source):
        return None  # single numbers that are equal by chance
    return Segment(unit, source, targets[source], ways)


def _common_stretch(unit: Unit, own: torch.Tensor) -> Segment | None:
    """One of the two is flat, and either may begin inside the other."""
    theirs, own = unit.initial().flatten(), own.flatten()
    for outer, inner in ((theirs, own), (own, theirs)):
        for start in (outer == inner[0]).nonzero().flatten()[:_MOST_STARTS].tolist():
            length = min(len(outer) - start, len(inner))
            if (
                length > 1
                and torch.equal(outer[start : start + length], inner[:length])
                and inner[:length].std() > 0
            ):
                spans = torch.arange(start, start + length), torch.arange(length)
                return Segment(unit, *(spans if outer is theirs else spans[::-1]), ("elements", "elements"))
    return None


def segments_of(weight: torch.Tensor, units: Sequence[Unit]) -> list[Segment]:
    """Segments that make all of it, each line once; none if there are no such."""
    for ways in (*_WAYS, ("elements", "elements")):
        is_flat = ways[0] == "elements"
        own, segments = weight.flatten() if is_flat else _hashes(weight, ways[1]), []
        covered = torch.zeros(len(own), dtype=torch.bool)
        for unit in units:
            if is_flat:
                segment = _common_stretch(unit, weight) if 1 in (weight.ndim, len(unit.piece.shape)) else None
            else:
                fits = _length(unit.piece.shape, ways[0]) == _length(weight.shape, ways[1])
                segment = (
                    _common_lines(unit, own, ways) if fits and (weight.ndim > 1 or ways == _WAYS[0]) else None
                )
            if segment and not covered[segment.target].all():
                covered[segment.target] = True
                segments.append(segment)
            if covered.all():
                return segments
    return []
