"""Functions for repro scripts on DTensor. A script copies those that it uses, so they need only torch."""

import itertools
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from autotest._adapters.dtensor import short_forms
from autotest._draw.meshes import larger_mesh_of
from autotest.placement import Placement

SHORT = short_forms
IMPORTS = """\
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.placement_types import _StridedShard"""
CONSTANTS = "implicit_replication()"  # see `Target.allowing_constants`


def mesh_source(device: str, ranks: Any) -> str:
    if not (larger := larger_mesh_of(Placement(device, ranks))):
        return f"DeviceMesh({device!r}, {ranks})"
    whole, names, kept = larger
    return f"DeviceMesh({device!r}, {whole}, mesh_dim_names={names})[{kept}]"


def sbp_source(kind: str, dim: int, reduction: str, stripes: int = 1) -> str:
    if stripes > 1:
        return f"_StridedShard({dim}, split_factor={stripes})"
    return {"split": f"Shard({dim})", "partial": f"Partial({reduction!r})", "broadcast": "Replicate()"}[kind]


def shard_of(whole: torch.Tensor, mesh: Any, placements: Any) -> torch.Tensor:
    """The part of a whole tensor that this rank should hold."""
    for axis, placement in enumerate(placements):
        if hasattr(placement, "dim"):
            dim, count, at = placement.dim, mesh.size(axis), mesh.get_local_rank(axis)
            stripes = whole.chunk(getattr(placement, "split_factor", 1), dim)
            chunks = [[*stripe.chunk(count, dim), *[stripe.narrow(dim, 0, 0)] * count] for stripe in stripes]
            whole = torch.cat([each[at] for each in chunks], dim)
    return whole


def place(sharded: bool, value: torch.Tensor, mesh: Any, placements: Any, terms: Any = None) -> torch.Tensor:
    """`value`, or a DTensor of it. In a partial layout, the ranks hold `terms`."""
    if not sharded:
        return value
    local = value
    if mesh.get_coordinate() is not None:
        if axes := [axis for axis, placement in enumerate(placements) if placement.is_partial()]:
            holders = list(itertools.product(*(range(mesh.size(axis)) for axis in axes)))
            local = terms[holders.index(tuple(mesh.get_local_rank(axis) for axis in axes))]
        local = shard_of(local, mesh, placements).contiguous()
        local = local if value.is_contiguous() else local.mT.contiguous().mT
    local = local.resolve_conj().conj_physical().conj() if value.is_conj() else local.clone()
    return DTensor.from_local(local, mesh, placements, shape=value.shape, stride=value.stride())


def writable(leaf: Any) -> torch.Tensor:
    """The same tensor, which in-place ops may write to. `clone` could change the layout, and hide the bug."""

    class Alias(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.detach())
        backward = staticmethod(lambda _, gradient: gradient)  # type: ignore[assignment]

    return Alias.apply(leaf)


def redistribute(sharded: bool, tensor: Any, mesh: Any, placements: Any) -> torch.Tensor:
    return tensor.redistribute(mesh, placements) if sharded else tensor.clone()


def gather(tensor: Any) -> torch.Tensor:
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()


def check_shard(actual: Any, expected: torch.Tensor) -> None:
    if isinstance(actual, DTensor):
        check_alike("layouts", str(actual.placements), actual)
        got, due = actual.to_local(), shard_of(expected, actual.device_mesh, actual.placements)
        assert got.shape == due.shape, (
            f"rank {dist.get_rank()}: expected local {due.shape}, actual {got.shape}"
        )
        assert got.dtype == actual.dtype, f"expected local dtype {actual.dtype}, actual {got.dtype}"


def check_replicas(actual: Any) -> None:
    check_alike("layouts", str(getattr(actual, "placements", None)), actual)
    check_alike("replicas", str(gather(actual).tolist()), actual)


def check_alike(what: str, own: str, tensor: Any) -> None:
    for group in tensor.device_mesh.get_all_groups() if isinstance(tensor, DTensor) else [dist.group.WORLD]:
        texts = [own] * dist.get_world_size(group)
        dist.all_gather_object(texts, own, group)
        assert len(set(texts)) == 1, f"the ranks' {what} differ: expected {texts[0]} on all, actual {texts}"
