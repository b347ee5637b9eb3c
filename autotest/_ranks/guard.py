"""Let a collective start only when all its ranks agree on its kind, sizes, dtype and reduce op.

Left alone, gloo hangs on different collectives, aborts some rank on different sizes, and returns garbage
on different dtypes or reduce ops. Every collective, functional or not, passes through a `c10d` op of the
dispatcher, so that is where the guard sits. The private torch APIs for this are used only here.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from autotest._core.world import world
from autotest._ranks.link import Link
from autotest._ranks.staging import through_cpu

# For each op, the argument whose tensors must be alike on all ranks, and whether their sizes must be.
COLLECTIVES = {
    "allreduce_": ("tensors", True),
    "allreduce_coalesced_": ("tensors", True),
    "reduce_": ("tensors", True),
    "broadcast_": ("tensors", True),
    "allgather_": ("output_tensors", True),
    "_allgather_base_": ("input_tensor", True),
    "allgather_coalesced_": ("input_list", True),
    "allgather_into_tensor_coalesced_": ("inputs", True),
    "reduce_scatter_": ("input_tensors", True),
    "_reduce_scatter_base_": ("input_tensor", True),
    "reduce_scatter_tensor_coalesced_": ("inputs", True),
    "gather_": ("input_tensors", True),
    "gather_into_tensor_": ("input_tensor", True),  # from torch 2.14
    "scatter_": ("output_tensors", True),
    "alltoall_": ("input_tensors", False),
    "alltoall_base_": ("input", False),
    "barrier": ("", False),
}
_POINT_TO_POINT = ("send", "recv_", "recv_any_source_")
_REDUCE_OPS = {op.value: name.lower() for name, op in dist.ReduceOp.RedOpType.__members__.items()}


def _describe(tensors: Any, sizes: bool) -> str:
    if isinstance(tensors, list):
        return ", ".join(_describe(each, sizes) for each in tensors)
    return str(tensors.dtype).removeprefix("torch.") + (f"[{tensors.numel()}]" if sizes else "")


def _meet(name: str, given: dict[str, Any], ranks: list[int], link: Link) -> None:
    compared, sizes = COLLECTIVES[name]
    equal_parts = name == "alltoall_base_" and not given["input_split_sizes"]
    details = [_describe(given[compared], sizes or equal_parts)] if compared else []
    if "reduce_op" in given:
        details.append(_REDUCE_OPS[given["reduce_op"].op()])
    if "root_rank" in given:
        details.append(f"root {given['root_rank']}")
    link.before_collective(f"{name.strip('_')}({', '.join(details)}) among ranks {ranks}", ranks)


def _is_staged(tensors: Any) -> bool:
    if isinstance(tensors, list):
        return any(map(_is_staged, tensors))
    return isinstance(tensors, torch.Tensor) and tensors.device.type == world.device


def _guarded(name: str, link: Link) -> Callable[..., Any]:
    op = getattr(torch.ops.c10d, name).default
    parameters, connected = [argument.name for argument in op._schema.arguments], set[Any]()

    def call(keys: Any, args: Any) -> Any:
        if not (world.devices.get("through_cpu") and _is_staged(list(args[:2]))):
            return op.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *args)
        if name in _POINT_TO_POINT:
            raise NotImplementedError(f"gloo cannot send tensors on {world.device}; give each rank a device")
        return through_cpu(op, args)

    def kernel(keys: Any, *args: Any) -> Any:
        given = dict(zip(parameters, args, strict=False))
        group = dist.ProcessGroup.unbox(given["process_group"])
        if name in COLLECTIVES:
            _meet(name, given, dist.get_process_group_ranks(group), link)
        if (route := (group.group_name, given.get("dst", given.get("src")))) in connected:
            return call(keys, args)
        # NCCL connects a group's ranks within its first call of each kind, which can take a minute.
        connected.add(route)
        link.status.update(connecting=True)
        try:
            return call(keys, args)
        finally:
            link.status.update(connecting=False)

    return kernel


def collectives() -> list[str]:
    """Those that this version of torch has."""
    return [name for name in COLLECTIVES if hasattr(torch.ops.c10d, name)]


def guard_collectives(link: Link) -> torch.library.Library:
    """Install the guard. It lasts as long as the returned object."""
    library = torch.library.Library("c10d", "IMPL")
    for name in (*collectives(), *_POINT_TO_POINT):
        library.impl(name, _guarded(name, link), "BackendSelect", with_keyset=True)
    return library
