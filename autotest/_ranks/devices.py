"""Give each rank its device, choose the backend that connects them, and tell whether a device still works."""

import os
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from autotest._core.device_types import full_precision
from autotest._core.world import world


@dataclass(frozen=True)
class Device:
    """The device of one rank."""

    name: str  # such as "cuda:1 (NVIDIA H100)"
    identity: str | None  # the same for ranks that share it, whichever number each of them sees it under


def accelerator() -> str | None:
    """The type of this machine's accelerators, found without starting their driver."""
    built_for = torch.accelerator.current_accelerator()
    return built_for.type if built_for and torch.accelerator.device_count() else None


def claim(kind: str, place: int, machine: str) -> Device:
    """Make a device the current one. `place` counts the ranks of this machine, which take turns.

    Libraries such as transformers take device number `LOCAL_RANK` of the type that torch says it has. So both
    are made to name this device.
    """
    module = torch.get_device_module(kind)
    if not module.is_available():
        raise RuntimeError(
            f"the run's device is {kind}, but torch {torch.__version__} finds none on {machine}"
        )
    index = place % module.device_count()
    if kind == accelerator():
        torch.accelerator.set_device_index(index)
        full_precision()
    elif hasattr(module, "set_device"):
        module.set_device(index)
    if kind != "cpu":
        os.environ["LOCAL_RANK"] = str(index)
    if accelerator() not in (None, kind):
        torch._C._get_accelerator = lambda *_, **__: torch.device(kind)
    about = module.get_device_properties(index) if hasattr(module, "get_device_properties") else None
    if about is None:
        return Device("cpu", None) if kind == "cpu" else Device(f"{kind}:{index}", f"{machine} {index}")
    return Device(f"{kind}:{index} ({about.name})", str(getattr(about, "uuid", f"{machine} {index}")))


def connection(kind: str, devices: list[Device]) -> dict[str, Any]:
    """How these ranks communicate, in the form of the report's `devices`.

    NCCL refuses two ranks on one device. So those use gloo, as do devices that torch has no backend for.
    """
    identities = [each.identity for each in devices if each.identity]
    shared, own = len(set(identities)) < len(identities), dist.Backend.default_device_backend_map.get(kind)
    backend = own if own and not shared and dist.is_backend_available(own) else "gloo"
    return {
        "type": kind,
        "names": [each.name for each in devices],
        "backend": backend,
        "shared": shared,
        "through_cpu": backend == "gloo" and bool(identities),
    }


def backend_string(devices: dict[str, Any]) -> str:
    """For `init_process_group`. Given a bare "gloo", `DeviceMesh` would add NCCL by itself."""
    return "gloo" if devices["type"] == "cpu" else f"cpu:gloo,{devices['type']}:{devices['backend']}"


def seed_device(seed: int) -> None:
    """torch asks a back end for `manual_seed_all`. Only mps, with its one device, has `manual_seed` alone."""
    module = torch.get_device_module(world.device)
    if seeding := getattr(module, "manual_seed_all", None) or getattr(module, "manual_seed", None):
        seeding(seed)


def error_of_holding(dtype: torch.dtype) -> Exception | None:
    """What the device raises for a tensor of this dtype, as mps does for float64."""
    try:
        torch.empty(1, dtype=dtype, device=world.device)
    except Exception as error:
        return None if is_broken() else error
    return None


def finish_kernels() -> None:
    """A kernel's error is raised only when the host next waits for the device."""
    if synchronize := getattr(torch.get_device_module(world.device), "synchronize", None):
        synchronize()


def is_broken() -> bool:
    """After a device-side assert or an illegal address, each later call in this process fails too."""
    for _ in range(2):  # an error that was merely pending is raised once
        try:
            finish_kernels()
        except RuntimeError:
            continue
        return False
    return True
