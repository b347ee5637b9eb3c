"""Run the collectives of a device's tensors on gloo, by way of the CPU.

gloo's own support for GPUs lacks some collectives and crashes in others. Repro scripts copy these functions,
so they need only torch.
"""

from typing import Any

import torch
import torch.distributed as dist


def through_cpu(op: Any, args: Any) -> Any:
    """Call a `c10d` op on copies, and wait for it. Each writes to its first argument alone."""
    tree = torch.utils._pytree
    copies = tree.tree_map_only(torch.Tensor, lambda each: each.data.to("cpu", copy=True), args)
    result = op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *copies)
    work = result[-1] if isinstance(result, tuple) else result
    dist.Work.unbox(work).wait()
    for own, copy in zip(tree.tree_leaves(args[0]), tree.tree_leaves(copies[0]), strict=True):
        own.data.copy_(copy)
    return (args[0], work) if isinstance(result, tuple) else work


def stage_collectives(names: list[str]) -> Any:
    """Send these `c10d` ops through the CPU, for as long as the returned object lives."""
    library = torch.library.Library("c10d", "IMPL")
    for name in names:
        op = getattr(torch.ops.c10d, name).default
        library.impl(name, lambda *args, op=op: through_cpu(op, args), "BackendSelect")
    return library
