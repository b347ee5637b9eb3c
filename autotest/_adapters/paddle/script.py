"""Functions for repro scripts on Paddle, which the adapter and its table of calls use too.

A script copies those that it uses, so they need only torch and Paddle. Paddle's private APIs for a rank's
shard are used only here.
"""

import os
import socket
from typing import Any

import paddle
import torch
import torch.distributed as dist
from paddle.distributed import Partial, ProcessMesh, ReduceType, Replicate, Shard  # noqa: F401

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

import paddle
from paddle.distributed import Partial, ProcessMesh, ReduceType, Replicate, Shard

GROUPS = {}  # torch's, through which the checks see all shards without any help from Paddle"""
CONSTANTS = "contextlib.nullcontext()"  # Paddle takes a plain tensor as replicated
SEED = "paddle.seed({})"
NO_GRAD = "paddle.no_grad()"


def mesh_source(device: str, ranks: Any) -> str:
    return f"start_mesh({ranks})"


def sbp_source(kind: str, dim: int, reduction: str) -> str:
    partial = f"Partial(ReduceType.kRed{reduction.title()})"
    return {"split": f"Shard({dim})", "partial": partial, "broadcast": "Replicate()"}[kind]


def name_ranks(rank: int, size: int, master: str) -> None:
    os.environ.update(
        PADDLE_TRAINER_ID=str(rank),
        PADDLE_TRAINERS_NUM=str(size),
        PADDLE_MASTER=master,
        PADDLE_CURRENT_ENDPOINT=master,
        PADDLE_TRAINER_ENDPOINTS=",".join([master] * size),
        PADDLE_DISTRI_BACKEND="gloo",
    )


def start_mesh(ranks: Any) -> Any:
    """None for a single rank, whose tensors are plain ones."""
    members = torch.tensor(ranks).flatten().tolist()
    if len(members) == 1:
        return None
    if not paddle.distributed.is_initialized():
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = [free.getsockname()[1]]
        dist.broadcast_object_list(port)
        name_ranks(dist.get_rank(), dist.get_world_size(), f"127.0.0.1:{port[0]}")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        paddle.distributed.init_parallel_env()
    GROUPS[tuple(members)] = dist.new_group(members)
    return ProcessMesh(ranks)


def torch_dtype(tensor: Any) -> torch.dtype:
    return getattr(torch, str(tensor.dtype).rpartition(".")[2].lower())


def local_of(tensor: Any) -> torch.Tensor:
    """This rank's shard. One without elements has no memory, and cannot be read."""
    local = tensor._local_value() if tensor.is_dist() else tensor
    if local._is_initialized() and 0 not in local.shape:
        return from_array(local.numpy(), torch_dtype(local))
    shape = list(tensor._local_shape if tensor.is_dist() else tensor.shape)
    return torch.empty(shape if 0 in shape else [0], dtype=torch_dtype(tensor))


def from_local(local: torch.Tensor, shape: Any, mesh: Any, placements: Any) -> Any:
    """Unlike `dtensor_from_local`, this takes the whole shape, which uneven shards do not tell."""
    plain = paddle.to_tensor(to_array(local), place=paddle.CPUPlace())
    if mesh is None:
        return plain
    if not shape:  # `dims=[]` would count as not given
        return paddle.base.core.dtensor_from_local(plain, mesh, placements)
    return paddle.Tensor(plain, dims=list(shape), process_mesh=mesh, placements=placements)


def ranks_of(mesh: Any) -> list[Any]:
    return torch.tensor(mesh.process_ids).view(mesh.shape).tolist()


def shard_of(whole: torch.Tensor, mesh: Any, placements: Any, rank: int) -> torch.Tensor:
    """The part of a whole tensor that a rank should hold; a view of it."""
    for placement, count, at in zip(placements, mesh.shape, coordinate(ranks_of(mesh), rank), strict=True):
        if placement.is_shard():
            dim = placement.get_dim()
            whole = [*whole.chunk(count, dim), *[whole.narrow(dim, 0, 0)] * count][at]
    return whole


def term_of(mesh: Any, placements: Any, rank: int) -> int:
    return term_at(ranks_of(mesh), [each.is_partial() for each in placements], rank)


def place(sharded: bool, value: torch.Tensor, mesh: Any, placements: Any, terms: Any = None) -> Any:
    """`value`, or a Paddle tensor of it. In a partial layout, the ranks hold `terms`."""
    if not sharded:
        return value
    local = value
    if mesh is not None:
        local = terms[term_of(mesh, placements, dist.get_rank())] if terms else value
        local = shard_of(local, mesh, placements, dist.get_rank())
    return from_local(local, value.shape, mesh, placements)


def writable(leaf: Any, local: torch.Tensor | None = None) -> Any:
    """A copy for in-place ops. `clone` could change the layout, and so hide the bug."""
    if isinstance(leaf, torch.Tensor):
        return leaf.clone()

    class Copy(paddle.autograd.PyLayer):
        @staticmethod
        def forward(ctx: Any, x: Any) -> Any:
            ctx.set_materialize_grads(False)
            layout = (x.process_mesh, x.placements) if x.is_dist() else (None, None)
            return from_local(local_of(x) if local is None else local, x.shape, *layout)

        @staticmethod
        def backward(ctx: Any, gradient: Any) -> Any:
            return gradient

    return Copy.apply(leaf)


def redistribute(sharded: bool, tensor: Any, mesh: Any, placements: Any) -> Any:
    return writable(paddle.distributed.reshard(tensor, mesh, placements) if sharded and mesh else tensor)


def gather(tensor: Any) -> torch.Tensor:
    """Sums and shards are put together here, so that no second bug gets in the way. Replicas are not."""
    if isinstance(tensor, torch.Tensor):
        return tensor.detach()
    if not tensor.is_dist():
        return local_of(tensor)
    mesh, placements, shape = tensor.process_mesh, tensor.placements, list(tensor.shape)
    kinds = [each.reduce_type() if each.is_partial() else None for each in placements]
    dtype = torch_dtype(tensor)
    sums = [ReduceType.kRedSum, ReduceType.kRedAvg]
    sums = sums if dtype.is_floating_point or dtype.is_complex else sums[: dtype is not torch.bool]
    if 0 not in shape and any(kind is not None and kind not in sums for kind in kinds):
        settled = [Replicate() if each.is_partial() else each for each in placements]
        return gather(paddle.distributed.reshard(tensor.detach(), mesh, settled))
    total = summed(
        local_of(tensor),
        shape,
        dtype,
        ranks_of(mesh),
        lambda rank: term_of(mesh, placements, rank),
        lambda whole, rank: shard_of(whole, mesh, placements, rank),
    )
    for kind, count in zip(kinds, mesh.shape, strict=True):
        total = total / count if kind is not None and kind == ReduceType.kRedAvg else total
    return total


def as_torch(result: Any) -> Any:
    """What the program returns, with whole torch tensors for the checks."""
    return mapped(lambda each: gather(each) if isinstance(each, paddle.Tensor) else each, result)


def backward(tensors: Any, gradients: Any, retain_graph: bool | None) -> None:
    """A result that has lost its graph gives no gradient. That is the finding, rather than an error."""
    if pairs := [(root, seed) for root, seed in with_seeds(tensors, gradients) if not root.stop_gradient]:
        paddle.autograd.backward([root for root, _ in pairs], [seed for _, seed in pairs], bool(retain_graph))


def operand(given: Any, like: Any) -> Any:
    """Paddle's functions take no Python number for a tensor."""
    return given if isinstance(given, paddle.Tensor) else paddle.full([], given, like.dtype)


def swapped(ndim: int, first: int, second: int) -> list[int]:
    order = list(range(ndim))
    order[first], order[second] = order[second], order[first]
    return order
