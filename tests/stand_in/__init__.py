"""An accelerator for the tests, on torch's PrivateUse1. Importing it adds the device type "standin".

It computes with the CPU's kernels, but is as strict as a GPU. Its tensors mix neither with the CPU's nor with
those of another device number, it has its own generators, autocast rules and collectives, and torch runs its
backward passes on threads of their own. A process cannot be rid of it again, so only launches import it.

These variables are read on import. Each is a list with commas.

- `STAND_IN_VISIBLE_DEVICES` names the devices, "0,1" by default.
- `STAND_IN_WRONG` has ops whose results are 1% too large: "mm" on all devices, or "mm:1" on number 1 alone.
- `STAND_IN_MISSING` has ops without a kernel and dtypes that the device cannot hold, as in "cos,float64".
"""

import os
import warnings
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from stand_in import building, device_module

TYPE = "standin"
BACKEND = "standin_ccl"
_ops = torch.ops.stand_in
# As on CUDA. The CPU's autocast leaves `exp` alone, which tells whose rules a reference has followed.
_IN_LOW_PRECISION, _IN_FLOAT32 = ("mm", "addmm", "bmm", "matmul", "linear"), ("exp",)


def waits():
    """How often this process has waited for the device: in copies, `item`, `synchronize` and so on."""
    return _ops.waits()


def trip_assert():
    """From now on each wait for the device raises, as after a device-side assert."""
    _ops.trip_assert()


@contextmanager
def planted(wrong="", missing=""):
    """Other faults than those of the variables, in the same words, for the time of the block."""
    _plant(wrong, missing)
    try:
        yield
    finally:
        _plant_as_variables_say()


def _plant(wrong, missing):
    _ops.clear_faults()
    for entry in filter(None, wrong.split(",")):
        name, _, only = entry.partition(":")
        for index in [int(only)] if only else range(device_module.device_count()):
            _ops.make_wrong(f"aten::{name}", index)
    for name in filter(None, missing.split(",")):
        if isinstance(dtype := getattr(torch, name, None), torch.dtype):
            _ops.remove_dtype(dtype)
        else:
            _ops.remove_kernel(f"aten::{name}")


def _plant_as_variables_say():
    _plant(os.environ.get("STAND_IN_WRONG", ""), os.environ.get("STAND_IN_MISSING", ""))


def _autocast_kernel(op, dtype):
    """`dtype` is None for that of the `autocast` block."""

    def cast(tensor):
        is_cast = tensor.device.type == TYPE and tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype or torch.get_autocast_dtype(TYPE)) if is_cast else tensor

    def kernel(*args, **kwargs):
        with torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(torch.DispatchKey.AutocastPrivateUse1)):
            return op(*tree_map_only(torch.Tensor, cast, args), **kwargs)

    return kernel


def _collective_kernel(op):
    """gloo works on the device's own memory, so nothing is copied and the host does not wait."""

    def kernel(*args):
        aliases = tree_map_only(torch.Tensor, _ops.cpu_alias, args)
        result = op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *aliases)
        if op is torch.ops.c10d.allreduce_.default:
            return args[0], _finished(result[-1], args[0])
        return (args[0], result[-1]) if isinstance(result, tuple) else result

    return kernel


def _finished(work, tensors):
    """DDP takes its gradients from the work's future, which would have the aliases on the CPU."""
    dist.Work.unbox(work).wait()
    future = torch.futures.Future()
    future.set_result(tensors)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()


def _fused_dropout(tensor, p, train):
    """As on CUDA, no hook sees the draw. The CPU's kernel would call `bernoulli_` through the dispatcher."""
    kept = 1 - p if train in (None, True) else 1.0
    own_kernel = torch.DispatchKeySet(torch.DispatchKey.PrivateUse1)
    mask = torch.ops.aten.bernoulli_.float.redispatch(own_kernel, torch.empty_like(tensor), kept)
    return tensor * mask * (1 / kept if kept else 0), mask.bool()


def _register_dropout():
    library = torch.library.Library("aten", "IMPL", "PrivateUse1")
    library.impl("native_dropout", _fused_dropout)
    return library


def _register_autocast():
    library = torch.library.Library("aten", "IMPL", "AutocastPrivateUse1")
    for names, dtype in ((_IN_LOW_PRECISION, None), (_IN_FLOAT32, torch.float32)):
        for name in names:
            library.impl(name, _autocast_kernel(getattr(torch.ops.aten, name).default, dtype))
    return library


def _register_collectives():
    dist.Backend.register_backend(BACKEND, dist.ProcessGroupGloo, devices=["cpu", TYPE])
    library = torch.library.Library("c10d", "IMPL", "PrivateUse1")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about replacing torch's kernels, which expect a compiled backend
        for name in torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1"):
            if name.startswith("c10d::"):
                op = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
                library.impl(op, _collective_kernel(op))
    return library


torch.ops.load_library(building.library())
torch.utils.rename_privateuse1_backend(TYPE)
torch._register_device_module(TYPE, device_module)
torch.utils.generate_methods_for_privateuse1_backend()
_ops.start(device_module.device_count())
_libraries = _register_dropout(), _register_autocast(), _register_collectives()  # kernels go with these
_plant_as_variables_say()
