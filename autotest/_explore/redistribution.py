"""Sweep redistribution like an op: from each layout to each other, forward and backward."""

import itertools
import random
from collections.abc import Sequence
from typing import Any

from autotest import sbp
from autotest._api.tensors import random_tensor
from autotest._catalog.opinfo import Subject, select
from autotest._core.world import world
from autotest._draw.aims import AIMS
from autotest._draw.choices import Kind, Recipe
from autotest._draw.layouts import PARTIALS, choices_for_axis
from autotest._draw.meshes import drawable_placements
from autotest._draw.values import DTYPES
from autotest._engine.search.plans import Plan
from autotest._proxy.case import required_case
from autotest.placement import Placement, members, mesh_shape
from autotest.sbp import Sbp

REDISTRIBUTE = Subject("redistribute", ())
_SPELLINGS = (REDISTRIBUTE.name, "to_global")
_SPLITS = [sbp.split(dim, stripes) for stripes in (1, 2) for dim in (0, 1)]
_SIZES = (0, 1, 3)  # the aims of even, uneven and empty shards
_MOST_PAIRS, _ON_THE_SIDE = 2500, 100  # for a mesh of all ranks in their order, and for any other


def with_redistribution(patterns: Sequence[str], modules: bool, ops_from: Sequence[str]) -> list[Subject]:
    """The sweep's subjects. Redistribution comes last, if it is named or if all of torch's ops are meant."""
    others = [pattern for pattern in patterns if pattern not in _SPELLINGS]
    is_meant = len(others) < len(patterns) or "*" in patterns or not (patterns or ops_from)
    subjects = select(others, modules, ops_from) if others or not patterns else []
    return [*subjects, REDISTRIBUTE] if is_meant else subjects


def redistribute() -> Any:
    """The body of every case."""
    case = required_case("a sweep")
    dtype = DTYPES[case.choices.pick("dtype", Kind.SUBJECT, len(DTYPES))]
    placement, tensor = case.placement(), random_tensor(2, dtype=dtype, nonfinite=True)
    if case.choices.pick("reversed", Kind.OPTIONAL, 2, lambda: 0):
        placement = Placement(placement.type, placement.ranks[::-1])
    return tensor.to_global(placement).to_global()


def _pairs(placement: Placement, kinds: list[Sbp]) -> list[tuple[tuple[Sbp, ...], tuple[Sbp, ...]]]:
    """No target can be asked to make a tensor partial, and no layout mixes kinds of partial."""
    axes = len(mesh_shape(placement))
    sources = itertools.product([*kinds, *PARTIALS], repeat=axes)
    unmixed = [source for source in sources if len(set(source) & set(PARTIALS)) < 2]
    return list(itertools.product(unmixed, itertools.product(kinds, repeat=axes)))


def plan_moves(dtypes: list[Any], has_stripes: bool, seed: str) -> Plan:
    """On one axis each pair meets each kind of size. With more axes, the kinds take turns."""
    rng, kinds = random.Random(seed), [sbp.broadcast, *(e for e in _SPLITS if has_stripes or e.stripes == 1)]
    cycles = itertools.count()
    for (mesh, placement), dtype in itertools.product(enumerate(drawable_placements()), dtypes):
        pairs, shape = _pairs(placement, kinds), mesh_shape(placement)
        is_main = list(members(placement)) == list(range(world.size)) and min(shape) > 1
        rng.shuffle(pairs)
        for number, pair in enumerate(
            pairs[: _MOST_PAIRS if is_main and dtype == dtypes[0] else _ON_THE_SIDE]
        ):
            fixed = {"mesh": mesh, "dtype": DTYPES.index(dtype), "reversed": 0}
            for name, layout in zip(("tensor0", "move0"), pair, strict=True):
                for axis, kind in enumerate(layout):
                    fixed |= choices_for_axis(name, axis, kind)
            for aim in _SIZES if len(shape) == 1 else [_SIZES[number % len(_SIZES)]]:
                yield Recipe(aim + AIMS * next(cycles), fixed)
            if is_main and not world.mesh and number < _ON_THE_SIDE // 4:
                yield Recipe(AIMS * next(cycles), fixed | {"reversed": 1})
