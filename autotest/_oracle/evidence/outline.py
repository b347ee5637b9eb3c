"""Which rank holds which elements of a small window onto a tensor, as plain data."""

from collections.abc import Sequence
from typing import Any

from autotest.placement import Layout, members

_MOST_ELEMENTS = 96
_MOST_ALONG = 8  # one dimension; twice that for a vector


def outline(shape: Sequence[int], layout: Layout, centre: Sequence[int] = ()) -> dict[str, Any]:
    """The window lies around `centre`, or else at the start. A layout that does not fit holds nothing."""
    window = _window(shape, centre or [0] * len(shape))
    ranks: list[dict[str, Any]] = []
    for rank in sorted(members(layout.placement)):
        ranks.append({"rank": rank, "due_shape": None, "holds": None})
        if layout.fits(shape):
            held = layout.indices(shape, rank)
            ranks[-1]["due_shape"] = [len(indices) for indices in held]
            ranks[-1]["holds"] = [
                [at for at in range(*span) if at in indices]
                for span, indices in zip(window, held, strict=True)
            ]
    return {
        "shape": list(shape),
        "sbp": [repr(sbp) for sbp in layout.sbp],
        "placement": layout.placement.ranks,
        "window": window,
        "ranks": ranks,
    }


def _window(shape: Sequence[int], centre: Sequence[int]) -> list[list[int]]:
    """Start and stop for each dimension. The last ones, which are drawn as a grid, are served first."""
    spans, room = [], _MOST_ELEMENTS
    for size, middle in zip(shape[::-1], centre[::-1], strict=True):
        length = min(size, room, _MOST_ALONG * (2 if len(shape) == 1 else 1))
        start = max(0, min(middle - length // 2, size - length))
        spans.append([start, start + length])
        room //= max(length, 1)
    return spans[::-1]
