"""Functions for repro scripts on OneFlow, which the adapter and its table of calls use too.

A script copies those that it uses, so they need only torch and OneFlow. OneFlow's private APIs are used only
here. Importing OneFlow joins the ranks, once for the life of a process, so only `start` does that.
"""

import functools
import importlib
import os
import re
import socket
import sys
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from autotest._adapters.common_script import (  # noqa: F401
    GROUPS,
    check_replicas,
    check_shard,
    coordinate,
    ints,
    mapped,
    summed,
    term_at,
    with_seeds,
)
from autotest.targets.arrays import from_array, to_array

IMPORTS = """\
import contextlib
import socket
from unittest import mock

# OneFlow listens on all interfaces. To keep it to this machine, run the command above as:
# unshare -rn sh -c 'ip link set lo up && torchrun --standalone ...'
GROUPS = {}  # torch's, through which the checks see all shards without any help from OneFlow"""
CONSTANTS = "contextlib.nullcontext()"
SEED = "oneflow.manual_seed({})"
NO_GRAD = "oneflow.no_grad()"

oneflow: Any


def mesh_source(device: str, ranks: Any) -> str:
    return f"start_mesh({ranks})"


def sbp_source(kind: str, dim: int, reduction: str) -> str:
    names = {"split": f"split({dim})", "partial": f"partial_{reduction}", "broadcast": "broadcast"}
    return f"oneflow.sbp.{names[kind]}"


def start(host: str) -> Any:
    """All ranks call this together. The port is a free one: an earlier set of ranks may still hold theirs."""
    global oneflow
    port = [0]
    if "oneflow" not in sys.modules:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = [free.getsockname()[1]]
        dist.broadcast_object_list(port)
    with mock.patch.dict(os.environ, MASTER_ADDR=host, MASTER_PORT=str(port[0])):
        oneflow = importlib.import_module("oneflow")
    return oneflow


def start_mesh(ranks: Any) -> Any:
    start("127.0.0.1")
    members = torch.tensor(ranks).flatten().tolist()
    GROUPS[tuple(members)] = dist.new_group(members)
    return oneflow.placement("cpu", ranks)


def wait_for_kernels() -> None:
    """Reading the generator waits for this rank's alone. OneFlow's `Sync` waits for all ranks."""
    oneflow.default_generator.get_state()


def torch_dtype(tensor: Any) -> torch.dtype:
    return getattr(torch, str(tensor.dtype).removeprefix("oneflow."))


def split_dim(sbp: Any) -> int | None:
    """An sbp tells its dimension only in its text."""
    match = re.search(r"split\(dim=(\d+)\)", str(sbp))
    return int(match[1]) if match else None


def local_of(tensor: Any) -> torch.Tensor:
    """This rank's shard."""
    with oneflow.no_grad():
        local = tensor.to_local() if tensor.is_global else tensor
        return from_array(local.numpy(), torch_dtype(local)).to(torch_dtype(local))


def from_local(local: torch.Tensor, shape: Any, mesh: Any, placements: Any) -> Any:
    """`to_global` would talk to the other ranks, and overwrite their replicas with the first one's."""
    dtype = getattr(oneflow, str(local.dtype).removeprefix("torch."))
    tensor = oneflow._C.global_empty(oneflow.Size(shape), dtype=dtype, placement=mesh, sbp=list(placements))
    if dist.get_rank() in mesh.ranks:
        held = tensor.to_local()
        assert tuple(held.shape) == local.shape, f"expected local shape {local.shape}, actual {held.shape}"
        if local.numel():
            held._copy_from_numpy(to_array(local))
    return tensor


def shard_of(whole: torch.Tensor, mesh: Any, placements: Any, rank: int) -> torch.Tensor:
    """The part of a whole tensor that a rank should hold; a view of it."""
    for sbp, count, at in zip(placements, mesh.ranks.shape, coordinate(mesh.ranks, rank), strict=True):
        if (dim := split_dim(sbp)) is not None:
            whole = whole.tensor_split(count, dim)[at]
    return whole


def term_of(mesh: Any, placements: Any, rank: int) -> int:
    return term_at(mesh.ranks, [each == oneflow.sbp.partial_sum for each in placements], rank)


def place(sharded: bool, value: torch.Tensor, mesh: Any, placements: Any, terms: Any = None) -> Any:
    """`value`, or a global tensor of it. In a partial layout, the ranks hold `terms`."""
    if not sharded:
        return value
    local, rank = value, dist.get_rank()
    if rank in mesh.ranks:
        local = shard_of(terms[term_of(mesh, placements, rank)] if terms else value, mesh, placements, rank)
    return from_local(local, value.shape, mesh, placements)


def writable(leaf: Any, local: torch.Tensor | None = None) -> Any:
    """A copy for in-place ops. `clone` could change the layout, and so hide the bug."""
    if isinstance(leaf, torch.Tensor):
        return leaf.clone()
    copy = functools.partial(from_local, local_of(leaf) if local is None else local)
    members = {
        "forward": staticmethod(lambda _, x: copy(x.shape, x.placement, x.sbp)),
        "backward": staticmethod(lambda _, gradient: gradient),
    }
    function: Any = type("Copy", (oneflow.autograd.Function,), members)
    return function.apply(leaf)


def redistribute(sharded: bool, tensor: Any, mesh: Any, placements: Any) -> Any:
    if not sharded:
        return tensor.clone()
    moved = tensor.to_global(placement=mesh, sbp=placements)
    return writable(moved) if (mesh, tuple(placements)) == (tensor.placement, tensor.sbp) else moved


def gather(tensor: Any) -> torch.Tensor:
    """Sums and shards are put together here, so that no second bug gets in the way. Replicas are not."""
    if isinstance(tensor, torch.Tensor):
        return tensor.detach()
    if tensor.is_local:
        return local_of(tensor)
    mesh, placements = tensor.placement, tensor.sbp
    return summed(
        local_of(tensor),
        tensor.shape,
        torch_dtype(tensor),
        mesh.ranks,
        lambda rank: term_of(mesh, placements, rank),
        lambda whole, rank: shard_of(whole, mesh, placements, rank),
    )


def as_torch(result: Any) -> Any:
    """What the program returns, with whole torch tensors for the checks."""

    def whole(each: Any) -> Any:
        if not isinstance(each, oneflow.Tensor):
            return each
        if each.is_global and dist.get_rank() not in each.placement.ranks:
            sys.exit()  # the ranks that hold it judge it
        return gather(each)

    return mapped(whole, result)


def backward(tensors: Any, gradients: Any, retain_graph: bool | None) -> None:
    """A result that has lost its graph gives no gradient. That is the finding, rather than an error."""
    if pairs := [(root, seed) for root, seed in with_seeds(tensors, gradients) if root.requires_grad]:
        seeds = [
            oneflow.ones(root.shape, **made_like(root)) if seed is None else seed for root, seed in pairs
        ]
        oneflow.autograd.backward([root for root, _ in pairs], seeds, bool(retain_graph))


def made_like(tensor: Any) -> dict[str, Any]:
    """The arguments by which a factory follows a tensor. New elements are no terms of a sum."""
    sbp = [oneflow.sbp.broadcast if each == oneflow.sbp.partial_sum else each for each in tensor.sbp]
    return {"dtype": tensor.dtype, "placement": tensor.placement, "sbp": sbp}


def with_long_indices(pair: Any) -> tuple[Any, Any]:
    """OneFlow's sorts count in int32."""
    return pair[0], pair[1].long()
