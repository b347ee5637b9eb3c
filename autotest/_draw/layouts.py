"""Draw layouts, and validate the placements and layouts that a test names."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch

from autotest import sbp
from autotest._core.world import world
from autotest._draw.aims import SPLIT, Nesting, is_hollow
from autotest._draw.choices import Choices, Kind
from autotest._draw.meshes import can_nest
from autotest.placement import Layout, Placement, members, mesh_shape, shared_layout, split_class
from autotest.sbp import Sbp

PARTIALS = (sbp.partial_sum, sbp.partial_avg, sbp.partial_max, sbp.partial_min)
_MOST_STRIPES = 32  # that are drawn
_KINDS = (sbp.broadcast, SPLIT, *PARTIALS)
_WEIGHTS = {"broadcast": 2, "split": 5, "partial": 1}


def can_hold(kind: Sbp, dtype: torch.dtype) -> bool:
    """Whether the reduction means anything for the dtype."""
    if kind.reduction == "avg":
        return dtype.is_floating_point or dtype.is_complex
    return not (kind.reduction in ("max", "min") and dtype.is_complex)


def _is_drawn(kind: Sbp, dtype: torch.dtype) -> bool:
    return can_hold(kind, dtype) and not (dtype is torch.bool and kind == sbp.partial_sum)


def is_plain(layout: Layout) -> bool:
    """Whether a user could ask for this layout, unlike some that a target's ops return."""
    return all(each.kind != "partial" or each in PARTIALS for each in layout.sbp)


def without_stripes(layout: Layout) -> Layout:
    return replace(layout, sbp=tuple(replace(each, stripes=1) for each in layout.sbp))


def draw_layout(
    choices: Choices,
    name: str,
    placement: Placement,
    tensor: torch.Tensor,
    partials: Sequence[Sbp] = PARTIALS,
    aimed: bool = True,
) -> Layout:
    """Draw one sbp for each mesh axis. Inputs follow the case's aim, and anything else is left to chance."""
    aim, rng = choices.aim, choices.rng
    wanted: Sbp | None = None
    if aimed:
        wanted = aim.lead if choices.name("input") == f"input{aim.leader}" else rng.choice(aim.others)
    allowed = [sbp.broadcast, *([SPLIT] if tensor.ndim else [])]
    allowed += [kind for kind in partials if _is_drawn(kind, tensor.dtype)]
    shape, chosen = mesh_shape(placement), list[Sbp]()
    # With an axis of size 1 first, it is the next one that decides what the ranks hold.
    main = next((axis for axis, count in enumerate(shape) if count > 1), 0)
    if aim.hollow_on:
        main = shape.index(max(shape))
    nesting = aim.nesting if wanted == SPLIT and can_nest(placement) else None
    for axis, count in enumerate(shape):

        def draw_kind(axis: int = axis, allowed: list[Sbp] = allowed) -> int:
            if nesting and axis != main and SPLIT in allowed:
                pending = [each for each in allowed if each in PARTIALS and nesting is Nesting.WITH_PARTIAL]
                return _KINDS.index(pending[0] if pending else SPLIT)
            if aimed and aim.hollow_on and axis != main:  # a second split could leave too few rows
                return _KINDS.index(sbp.broadcast)
            if wanted in allowed and (axis == main or rng.random() < 0.5):
                return _KINDS.index(wanted)
            return _KINDS.index(rng.choices(allowed, [_WEIGHTS[each.kind] for each in allowed])[0])

        def draw_dim(axis: int = axis, count: int = count) -> int:
            if nesting is Nesting.SAME_DIM and axis > main and chosen[main].kind == "split":
                return chosen[main].dim
            parts = math.prod(shape) if nesting is Nesting.SAME_DIM else count
            dims = [dim for dim, size in enumerate(tensor.shape) if split_class(size, parts) == aim.sizes]
            if aim.hollow_on:
                dims = [dim for dim in dims if is_hollow(tensor.shape[dim], parts)] or dims
            dims = dims if aimed and dims else list(range(tensor.ndim))
            return (
                dims[aim.dim % len(dims)]
                if aimed and aim.dim is not None and axis == main
                else rng.choice(dims)
            )

        kind = _KINDS[choices.pick(f"{name}.sbp{axis}", Kind.LAYOUT, len(_KINDS), draw_kind, axis=axis)]
        if kind not in allowed:
            kind = sbp.broadcast
        elif kind == SPLIT:
            dim = choices.pick(f"{name}.dim{axis}", Kind.SPLIT_DIM, tensor.ndim, draw_dim, (name, 0), axis)
            # Under FSDP over tensor parallelism, there is one stripe for each rank of the inner axis.
            inner = math.prod(shape[axis + 1 :]) if nesting is Nesting.SAME_DIM else 1
            stripes = _stripes(tensor.shape[dim], count, inner) if aim.striped and axis == main else 1
            kind = sbp.split(
                dim,
                1
                + choices.pick(
                    f"{name}.stripes{axis}", Kind.LAYOUT, _MOST_STRIPES, partial(int, stripes - 1), axis=axis
                ),
            )
        elif kind in PARTIALS:
            allowed = [each for each in allowed if each not in PARTIALS or each == kind]
        chosen.append(kind)
    return shared_layout(placement, tuple(chosen))


def _stripes(size: int, count: int, inner: int) -> int:
    """The fewest that divide the size, as those of views and of FSDP do; or else two."""
    if inner > 1:
        return min(inner, _MOST_STRIPES)
    return next((each for each in range(2, 5) if size % each == 0 and size // each >= count), 2)


def choices_for_axis(name: str, axis: int, kind: Sbp) -> dict[str, int]:
    """The choices with which `draw_layout` gives the named tensor this sbp."""
    if kind.kind == "split":
        numbers = {"sbp": _KINDS.index(SPLIT), "dim": kind.dim, "stripes": kind.stripes - 1}
        return {f"{name}.{part}{axis}": number for part, number in numbers.items()}
    return {f"{name}.sbp{axis}": _KINDS.index(kind)}


def choices_for(
    names: Sequence[str], layouts: Sequence[Layout], dtypes: Sequence[torch.dtype]
) -> dict[str, int] | None:
    """The same for whole layouts of several tensors. None if one of them is never drawn."""
    choices: dict[str, int] = {}
    for name, layout, dtype in zip(names, layouts, dtypes, strict=True):
        if not is_plain(layout) or not all(_is_drawn(e, dtype) for e in layout.sbp if e.kind == "partial"):
            return None
        for axis, kind in enumerate(layout.sbp):
            choices |= choices_for_axis(name, axis, kind)
    return choices


def checked_placement(placement: Any) -> Placement:
    if not isinstance(placement, Placement):
        raise TypeError(f"placement must be a Placement, got {placement!r}")
    if outside := [rank for rank in members(placement) if rank >= world.size]:
        raise ValueError(
            f"placement={placement!r} names rank {outside[0]}, outside the world of {world.size} ranks"
        )
    return placement


def as_sbp(given: Any) -> tuple[Sbp, ...]:
    """One sbp or several, from ours or from torch's `Shard`, `_StridedShard`, `Replicate` and `Partial`."""

    def convert(each: Any) -> Sbp:
        if isinstance(each, Sbp) and each.power == 1:
            return each
        kind = type(each).__name__ if hasattr(each, "is_replicate") else None
        if kind == "Replicate":
            return sbp.broadcast
        if kind in ("Shard", "_StridedShard"):
            return sbp.split(each.dim, int(getattr(each, "split_factor", 1)))
        if kind == "Partial" and Sbp("partial", reduction=each.reduce_op) in PARTIALS:
            return Sbp("partial", reduction=each.reduce_op)
        raise TypeError(
            f"sbp must be sbp.split(d), sbp.broadcast, a partial or a list of them, got {given!r}"
        )

    return tuple(map(convert, given if isinstance(given, list | tuple) else [given]))


def checked_layout(placement: Placement, given: tuple[Sbp, ...], tensor: torch.Tensor) -> Layout:
    return _checked_layout(placement, given, tensor.shape)


@lru_cache(maxsize=1024)
def _checked_layout(placement: Placement, given: tuple[Sbp, ...], shape: torch.Size) -> Layout:
    axes = len(mesh_shape(placement))
    if len(given) != axes:
        raise ValueError(
            f"sbp={list(given)} has length {len(given)}, but {placement!r} needs one for each of its "
            f"{axes} mesh axes"
        )
    for each in given:
        if each.kind == "split" and not -len(shape) <= each.dim < len(shape):
            raise ValueError(
                f"sbp=split({each.dim}) splits dimension {each.dim}, which a tensor of shape "
                f"{tuple(shape)} lacks"
            )
    if len({each for each in given if each.kind == "partial"}) > 1:
        raise ValueError(f"sbp={list(given)} mixes kinds of partial, whose order of reduction is undefined")
    return shared_layout(
        placement,
        tuple(replace(each, dim=each.dim % len(shape)) if each.kind == "split" else each for each in given),
    )
