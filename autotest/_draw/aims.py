"""What each case goes for. Cases cycle through the aims, so a few of them reach every kind of layout."""

import random
from dataclasses import dataclass
from enum import Enum

from autotest import sbp
from autotest._core.world import world
from autotest.placement import split_class
from autotest.sbp import Sbp

SPLIT = sbp.split(0)  # stands for a split of any dimension

# Styles of values, simplest first.
STYLES = 4
SMALL_WHOLE_NUMBERS, UNIFORM, TIED_EXTREMES, WITH_EDGES = range(STYLES)

# Magnitudes of values, for tensors whose test names no range.
MAGNITUDES = 5
ORDINARY, LARGE, TINY, HUGE, MINUTE = range(MAGNITUDES)


class Nesting(Enum):
    """How a split tensor lies along the other axes of its mesh."""

    SAME_DIM = "split on the same dimension"
    WITH_PARTIAL = "partial"


@dataclass(frozen=True)
class Aim:
    """The kind of layout, sizes and values that one case goes for."""

    sizes: str | None  # even, uneven or empty: how split dimensions should divide
    lead: Sbp | None  # the layout of the leading tensor; None draws any
    others: tuple[Sbp | None, ...]  # the other tensors draw from these
    leader: int  # which tensor leads, in the order of first use
    dim: int | None  # split every tensor on this dimension, so that operands line up
    plain_mesh: bool
    style: int
    striped: bool = False
    nesting: Nesting | None = None  # for a mesh with several axes
    magnitude: int = ORDINARY
    # If not 0, the case splits a mesh axis of so many ranks, with sizes for which that `is_hollow`.
    hollow_on: int = 0


def _partial(kind: Sbp) -> tuple[None, Sbp, tuple[Sbp, ...]]:
    return None, kind, (sbp.broadcast, sbp.broadcast, kind, kind, SPLIT)


_AIMS: tuple[tuple[str | None, Sbp | None, tuple[Sbp | None, ...]], ...] = (
    ("even", SPLIT, (SPLIT,)),
    ("uneven", SPLIT, (SPLIT,)),
    (None, sbp.partial_sum, (sbp.broadcast,)),
    ("empty", SPLIT, (SPLIT, SPLIT, sbp.broadcast)),
    (None, sbp.broadcast, (sbp.broadcast,)),
    _partial(sbp.partial_max),
    ("even", SPLIT, (sbp.broadcast,)),
    _partial(sbp.partial_avg),
    _partial(sbp.partial_min),
    (None, sbp.broadcast, (SPLIT,)),
    _partial(sbp.partial_sum),
    ("uneven", SPLIT, (sbp.broadcast, None)),
    (None, None, (None,)),
)


AIMS = len(_AIMS)
# For each cycle in turn, the aims whose splits are striped, and those that are about two axes together.
_STRIPED = ((11,), (0, 9), (1, 6), (0, 11))
_NESTED = {0: Nesting.SAME_DIM, 1: Nesting.SAME_DIM, 6: Nesting.WITH_PARTIAL, 11: Nesting.SAME_DIM}
# For each cycle in turn, the aims whose values are not ordinary.
_MAGNITUDES = (
    {6: LARGE, 9: TINY},
    {0: HUGE, 2: LARGE, 4: MINUTE, 11: HUGE, 12: TINY},
    {1: LARGE, 4: HUGE, 6: MINUTE, 10: TINY},
    {0: TINY, 5: LARGE, 7: HUGE, 11: MINUTE},
)
# For each cycle in turn, the aims that give way to a hollow split if the ranks are enough. Each has the
# dimension to split, the layout of the other tensors, and whether it takes only the fewest ranks.
_HOLLOW: tuple[dict[int, tuple[int, Sbp, bool]], ...] = (
    {3: (0, SPLIT, False)},
    {3: (0, sbp.broadcast, True), 6: (-1, SPLIT, False)},
    {3: (1, sbp.broadcast, False)},
    {6: (-1, SPLIT, True)},
)
_STRIPED_ON_ONE_AXIS, _FEWEST_FOR_TWO_AXES = 3 * AIMS, 4  # that attempt; else nearly all stripes are nested
_FEWEST_FOR_HOLLOW = 3  # ranks; on two, only a single row leaves a shard empty


def splits(aim: int) -> bool:
    return SPLIT in (_AIMS[aim][1], *_AIMS[aim][2][:1])


def aim_for(attempt: int, first_style: int, rng: random.Random) -> Aim:
    """Attempts cycle through the aims. Within four cycles, each aim meets each style of values."""
    cycle, aim = divmod(attempt, AIMS)
    sizes, lead, others = _AIMS[aim]
    lined_up = attempt == 0 or (others == (SPLIT,) and lead == SPLIT and rng.random() < 0.7)
    dim = (cycle + aim) * (cycle % 2 or aim) if lined_up else None
    style = (first_style + cycle + aim) % STYLES
    if style == TIED_EXTREMES and attempt:
        dim = -1  # so that the ranks' order is not the elements' order
    ranks = max(world.mesh) if world.mesh else world.size
    if ranks >= _FEWEST_FOR_HOLLOW and (hollow := _HOLLOW[cycle % len(_HOLLOW)].get(aim)):
        dim, other, on_fewest = hollow
        ranks = _FEWEST_FOR_HOLLOW if on_fewest and not world.mesh else ranks
        return Aim("empty", SPLIT, (other,), 0, dim, plain_mesh=True, style=style, hollow_on=ranks)
    magnitude = _MAGNITUDES[cycle % len(_MAGNITUDES)].get(aim, ORDINARY)
    if magnitude == LARGE:
        dim = -1  # along which a softmax or a norm has to combine the ranks' results
    return Aim(
        sizes,
        lead,
        others,
        leader=0 if cycle % 2 == 0 else rng.choice((0, 1, 1, 2)),
        dim=dim,
        plain_mesh=attempt < 3 or (ranks >= _FEWEST_FOR_TWO_AXES and attempt == _STRIPED_ON_ONE_AXIS),
        style=style,
        striped=aim in _STRIPED[cycle % len(_STRIPED)],
        nesting=_NESTED.get(aim),
        magnitude=magnitude,
    )


def is_hollow(size: int, ranks: int) -> bool:
    """Whether a split leaves a shard empty although there are as many rows as ranks, as with 4 rows on 3.

    DTensor replicates a tensor with fewer rows, so only such a split takes an empty shard to a kernel.
    """
    return size >= ranks and split_class(size, ranks) == "empty"
