"""DTensor's placements as ours, and ours as DTensor's."""

from collections.abc import Iterable
from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Replicate, Shard

from autotest import sbp
from autotest._adapters.dtensor import internals
from autotest.placement import Layout, Placement
from autotest.sbp import Sbp


def to_torch(each: Sbp) -> Any:
    if each.kind == "split":
        return Shard(each.dim) if each.stripes == 1 else internals.striped(each.dim, each.stripes)
    return Partial(each.reduction) if each.kind == "partial" else Replicate()


def from_torch(placement: Any, ndim: int) -> Sbp:
    if placement.is_replicate():
        return sbp.broadcast
    if placement.is_partial():
        return Sbp("partial", reduction=placement.reduce_op, power=internals.norm_power(placement))
    dim = placement.dim + ndim * (placement.dim < 0)
    return Sbp("split", dim, stripes=internals.stripes(placement))


def placement_of(mesh: DeviceMesh) -> Placement:
    return Placement(mesh.device_type, mesh.mesh.tolist())


def wanted_layout(mesh: DeviceMesh, placements: Iterable[Any], ndim: int) -> Layout:
    """The layout that a rule asks of an input. Indices that are to be masked are no terms of a sum."""
    masked = Sbp("partial", reduction="masked")
    axes = (masked if internals.is_masked(each) else from_torch(each, ndim) for each in placements)
    return Layout(placement_of(mesh), tuple(axes))
