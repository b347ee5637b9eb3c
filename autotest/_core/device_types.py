"""Which device types there are, and the little that is particular to CUDA. No other module names it.

All other code reaches a device through `world.device` and `torch.get_device_module`. Importing this module
does not import torch.
"""

import sys
from contextlib import suppress

CUDA = "cuda"
USUAL = ("cpu", CUDA)  # every build of torch knows these, and so do the other frameworks
# `full_precision`, as a line of a script
FULL_PRECISION = "torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False"


def is_device_type(name: str) -> bool:
    """Whether torch has a module for such a device, as it has `torch.xpu`. There need not be one at hand."""
    if name in USUAL:
        return True
    import torch  # which a run on the usual devices need not wait for

    if name.isidentifier() and hasattr(vars(torch).get(name), "is_available"):
        with suppress(RuntimeError):  # torch has such modules for other things than devices too
            return torch.device(name).type == name
    return False


def can_hold_mesh(kind: str) -> bool:
    """Whether the device's module has what `DeviceMesh` calls. That of mps has not."""
    if kind in USUAL:
        return True
    import torch

    return hasattr(torch.get_device_module(kind), "is_initialized")


def no_mesh_text(kind: str) -> str:
    return f"DeviceMesh needs torch.{kind}.is_initialized, which this torch lacks"


def full_precision() -> None:
    """TF32 keeps 10 bits of float32's 23. cuDNN uses it by default, and cuBLAS if a variable says so."""
    import torch

    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.set_flags(_allow_tf32=False)  # assigning it fails once `op_db` has been imported


def is_driver_started() -> bool:
    """Whether this process has started CUDA, which a forked child could then not use."""
    torch = sys.modules.get("torch")
    return bool(torch and torch.cuda.is_initialized())
