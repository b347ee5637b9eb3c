"""`torch.standin`. It has what torch itself asks of a back end, and no conveniences such as `manual_seed`."""

import os
from contextlib import nullcontext
from types import SimpleNamespace

import torch

_VISIBLE = os.environ.get("STAND_IN_VISIBLE_DEVICES", "0,1").split(",")

Event, Stream = torch.Event, torch.Stream
current_device, set_device = torch.accelerator.current_device_index, torch.accelerator.set_device_index
current_stream, synchronize = torch.accelerator.current_stream, torch.accelerator.synchronize
stream = nullcontext
_initialized = True  # or activation checkpointing would not restore the generator


def is_available():
    return True


def is_initialized():
    return True


def _is_in_bad_fork():
    return False


def device_count():
    return len(_VISIBLE)


def _index(device):
    index = torch.device(device).index if isinstance(device, str | torch.device) else device
    return current_device() if index is None else index


def device(device):
    return torch.accelerator.device_index(_index(device))


def get_device_properties(device=None):
    return SimpleNamespace(name="stand-in", uuid=f"stand-in {_VISIBLE[_index(device)]}")


def get_amp_supported_dtype():
    return [torch.bfloat16, torch.float16]


def _generator(device):
    return torch.ops.stand_in.default_generator(_index(device))


def manual_seed_all(seed):
    for index in range(device_count()):
        _generator(index).manual_seed(seed)


def get_rng_state(device=None):
    return _generator(device).get_state()


def set_rng_state(state, device=None):
    _generator(device).set_state(state)
