"""List, draw and validate placements and layouts."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from autotest import sbp
from autotest._draw.aims import SPLIT
from autotest._draw.choices import Choices, Kind
from autotest._world import world
from autotest.placement import Layout, Placement, members, mesh_shape, split_class
from autotest.sbp import Sbp

PARTIALS = (sbp.partial_sum, sbp.partial_avg, sbp.partial_max, sbp.partial_min)
_KINDS = (sbp.broadcast, SPLIT, *PARTIALS)


@cache
def placements(size: int, device: str) -> tuple[Placement, ...]:
    """All ranks in a row; in two and three axes where they factor; and subsets, some without rank 0."""
    ranks = np.arange(size)
    meshes: list[Any] = [ranks]
    if rows := next((k for k in range(2, size) if size % k == 0), None):
        meshes.append(ranks.reshape(rows, -1))
    if size % 4 == 0 and size >= 8:
        meshes.append(ranks.reshape(2, 2, -1))
    if size > 2:
        meshes.append(ranks[:2])
    if size > 1:
        meshes.append(ranks[1:])
    return tuple(Placement(device, mesh) for mesh in meshes)


@cache
def _drawable_placements(size: int, device: str) -> list[Placement]:
    """Simplest first. One rank alone distributes nothing, so a case is not spent on it."""
    usable = [each for each in placements(size, device) if len(members(each)) >= min(2, size)]
    return sorted(
        usable, key=lambda each: (len(mesh_shape(each)), 0 not in members(each), len(members(each)))
    )


def draw_placement(choices: Choices, axes: int | None = None) -> Placement:
    """Draw a placement, with that many mesh axes if the world has such a one."""
    options = _drawable_placements(world.size, world.device)
    options = [each for each in options if len(mesh_shape(each)) == axes] or options
    everyone = placements(world.size, world.device)[0]

    def aimed() -> int:
        if choices.aim.plain_mesh and everyone in options:
            return options.index(everyone)
        weights = [5 if len(members(each)) == world.size else 1 for each in options]
        return choices.rng.choices(range(len(options)), weights)[0]

    return options[choices.pick("mesh", Kind.LAYOUT, len(options), aimed)]


def can_hold(kind: Sbp, dtype: torch.dtype) -> bool:
    """Whether the reduction means anything for the dtype."""
    if kind.reduction == "avg":
        return dtype.is_floating_point or dtype.is_complex
    return not (kind.reduction in ("max", "min") and dtype.is_complex)


def _is_drawn(kind: Sbp, dtype: torch.dtype) -> bool:
    return can_hold(kind, dtype) and not (dtype is torch.bool and kind == sbp.partial_sum)


def is_plain(layout: Layout) -> bool:
    """Whether a user could ask for this layout, unlike some that a target's ops return."""
    return all(each.stripes == 1 and (each.kind != "partial" or each in PARTIALS) for each in layout.sbp)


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
    chosen: list[Sbp] = []
    for axis, count in enumerate(mesh_shape(placement)):

        def draw_kind(axis: int = axis, allowed: list[Sbp] = allowed) -> int:
            if wanted in allowed and (axis == 0 or rng.random() < 0.5):
                return _KINDS.index(wanted)
            return _KINDS.index(
                rng.choices(allowed, [5 if k == SPLIT else 2 - (k in PARTIALS) for k in allowed])[0]
            )

        def draw_dim(axis: int = axis, count: int = count) -> int:
            dims = [dim for dim, size in enumerate(tensor.shape) if split_class(size, count) == aim.sizes]
            dims = dims if aimed and dims else list(range(tensor.ndim))
            return (
                dims[aim.dim % len(dims)] if aimed and aim.dim is not None and not axis else rng.choice(dims)
            )

        kind = _KINDS[choices.pick(f"{name}.sbp{axis}", Kind.LAYOUT, len(_KINDS), draw_kind)]
        if kind not in allowed:
            kind = sbp.broadcast
        elif kind == SPLIT:
            kind = sbp.split(
                choices.pick(f"{name}.dim{axis}", Kind.SPLIT_DIM, tensor.ndim, draw_dim, (name, 0))
            )
        elif kind in PARTIALS:
            allowed = [each for each in allowed if each not in PARTIALS or each == kind]
        chosen.append(kind)
    return Layout(placement, tuple(chosen))


def choices_for_axis(name: str, axis: int, kind: Sbp) -> dict[str, int]:
    """The choices with which `draw_layout` gives the named tensor this sbp."""
    if kind.kind == "split":
        return {f"{name}.sbp{axis}": _KINDS.index(SPLIT), f"{name}.dim{axis}": kind.dim}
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
    """One sbp or several, from ours or from torch's `Shard`, `Replicate` and `Partial`."""

    def convert(each: Any) -> Sbp:
        if isinstance(each, Sbp) and (each.stripes, each.power) == (1, 1):
            return each
        kind = type(each).__name__ if hasattr(each, "is_replicate") else None
        if kind == "Replicate":
            return sbp.broadcast
        if kind == "Shard":
            return sbp.split(each.dim)
        if kind == "Partial" and Sbp("partial", reduction=each.reduce_op) in PARTIALS:
            return Sbp("partial", reduction=each.reduce_op)
        raise TypeError(
            f"sbp must be sbp.split(d), sbp.broadcast, a partial or a list of them, got {given!r}"
        )

    return tuple(map(convert, given if isinstance(given, list | tuple) else [given]))


def checked_layout(placement: Placement, given: tuple[Sbp, ...], tensor: torch.Tensor) -> Layout:
    axes = len(mesh_shape(placement))
    if len(given) != axes:
        raise ValueError(
            f"sbp={list(given)} has length {len(given)}, but {placement!r} needs one for each of its "
            f"{axes} mesh axes"
        )
    for each in given:
        if each.kind == "split" and not -tensor.ndim <= each.dim < tensor.ndim:
            raise ValueError(
                f"sbp=split({each.dim}) splits dimension {each.dim}, which a tensor of shape "
                f"{tuple(tensor.shape)} lacks"
            )
    if len({each for each in given if each.kind == "partial"}) > 1:
        raise ValueError(f"sbp={list(given)} mixes kinds of partial, whose order of reduction is undefined")
    return Layout(
        placement,
        tuple(sbp.split(each.dim % tensor.ndim) if each.kind == "split" else each for each in given),
    )
