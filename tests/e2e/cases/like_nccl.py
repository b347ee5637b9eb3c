"""Two habits of NCCL that the stand-in accelerator's collectives lack. Calling a function adds one."""

import time

import torch


def slow_communicators(seconds):
    """Each process's first all-reduce takes this long to start."""
    op, started = torch.ops.c10d.allreduce_.default, []
    redispatch = op.redispatch

    def slow(*args):
        time.sleep(0 if started else seconds)
        started.append(True)
        return redispatch(*args)

    op.redispatch = slow


def nccl_dtypes():
    """int16 is refused in NCCL's words, by compiled code, with a TypeError."""
    op = torch.ops.c10d.allreduce_.default
    redispatch = op.redispatch

    def refusing(keys, tensors, *args):
        if tensors[0].dtype is torch.int16:
            refusal = TypeError("Input tensor data type is not supported for NCCL process group: Short")
            finished = (_ for _ in ())
            list(finished)
            finished.throw(refusal)  # which leaves no `raise` in the traceback
        return redispatch(keys, tensors, *args)

    op.redispatch = refusing
