"""Let a collective start only when all its ranks agree on its kind, sizes, dtype and reduce op.

Left alone, gloo hangs on different collectives, aborts some rank on different sizes, and returns garbage
on different dtypes or reduce ops. Every collective, functional or not, passes through a `c10d` op of the
dispatcher, so that is where the guard sits. The private torch APIs for this are used only here.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from autotest._ranks.link import Link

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
_REDUCE_OPS = {op.value: name.lower() for name, op in dist.ReduceOp.RedOpType.__members__.items()}


def _describe(tensors: Any, sizes: bool) -> str:
    if isinstance(tensors, list):
        return ", ".join(_describe(each, sizes) for each in tensors)
    return str(tensors.dtype).removeprefix("torch.") + (f"[{tensors.numel()}]" if sizes else "")


def _guarded(name: str, link: Link) -> Callable[..., Any]:
    op = getattr(torch.ops.c10d, name).default
    parameters = [argument.name for argument in op._schema.arguments]
    compared, sizes = COLLECTIVES[name]

    def kernel(keys: Any, *args: Any) -> Any:
        given = dict(zip(parameters, args, strict=False))
        ranks = dist.get_process_group_ranks(dist.ProcessGroup.unbox(given["process_group"]))
        equal_parts = name == "alltoall_base_" and not given["input_split_sizes"]
        details = [_describe(given[compared], sizes or equal_parts)] if compared else []
        if "reduce_op" in given:
            details.append(_REDUCE_OPS[given["reduce_op"].op()])
        if "root_rank" in given:
            details.append(f"root {given['root_rank']}")
        link.before_collective(f"{name.strip('_')}({', '.join(details)}) among ranks {ranks}", ranks)
        return op.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *args)

    return kernel


def guard_collectives(link: Link) -> torch.library.Library:
    """Install the guard. It lasts as long as the returned object."""
    library = torch.library.Library("c10d", "IMPL")
    for name in COLLECTIVES:
        if hasattr(torch.ops.c10d, name):
            library.impl(name, _guarded(name, link), "BackendSelect", with_keyset=True)
    return library
