"""Stand-ins for what a GPU and NCCL do, made of the CPU and gloo. A test file calls those that it needs."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, _dispatch, _random

_asserted = []


def device_asserts():
    """After `trip_assert`, every wait for the device raises, until the process ends."""

    def synchronize(device=None):
        if _asserted:
            raise RuntimeError("CUDA error: device-side assert triggered")

    torch.cpu.synchronize = synchronize


def trip_assert():
    _asserted.append(True)


def slow_communicators(seconds):
    """Each process's first all-reduce takes this long to start."""
    op, started = torch.ops.c10d.allreduce_.default, []
    redispatch = op.redispatch

    def slow(*args):
        time.sleep(0 if started else seconds)
        started.append(True)
        return redispatch(*args)

    op.redispatch = slow


def rng_tracker():
    """The first random op broadcasts the generator's state over the whole world."""

    class Tracker:
        distribute_region_enabled = False

        def __init__(self, *_):
            dist.broadcast(torch.get_rng_state(), 0)

    torch.cpu.get_rng_state, torch.cpu.set_rng_state = torch.get_rng_state, torch.set_rng_state
    _random.OffsetBasedRNGTracker = Tracker
    assert _dispatch.random is _random


def backward_thread():
    """All backward passes run on one thread, for which the caller waits."""
    run, pools = torch.autograd._engine_run_backward, []

    def _engine_run_backward(*args, **kwargs):
        pools.extend([] if pools else [ThreadPoolExecutor(1)])
        done = threading.Lock()
        done.acquire()
        future = pools[0].submit(run, *args, **kwargs)
        future.add_done_callback(lambda _: done.release())
        done.acquire()
        return future.result()

    torch.autograd._engine_run_backward = _engine_run_backward


def gpus(uuid):
    """Each rank sees one device, numbered 0. `uuid` gives its identity."""
    torch.cpu.get_device_properties = lambda _: SimpleNamespace(name="stand-in", uuid=uuid())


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


def on_target(action):
    """A doubling for `dual` that also calls `action`, on the target alone."""

    def doubled(x):
        if isinstance(x, DTensor):
            action()
        return x * 2

    return doubled
