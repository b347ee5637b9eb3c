"""A user's ops for `autotest sweep --ops-from`, most with a planted fault."""

import os
import time
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor
from torch.testing import make_tensor
from torch.testing._internal.common_dtype import floating_types
from torch.testing._internal.opinfo.core import OpInfo, SampleInput


def is_split(x):
    return isinstance(x, DTensor) and x.placements[0].is_shard()


def doubled(x):
    return x * 2


def wrong_when_even(x):
    """The sample's size, 5, never splits evenly."""
    return x * (3 if is_split(x) and x.shape[0] % 2 == 0 else 2)


def wrong_with_an_option(x, halve=False):
    """No sample gives the option."""
    return x / 2 if halve and not is_split(x) else x * 1


def crashing(x):
    if is_split(x) and x.shape[0] == 1 and torch.distributed.get_rank() == 1:
        os._exit(7)
    return x * 2


def crashing_the_reference(x):
    if x.shape[0] % 2 == 0:
        os._exit(7)
    return x * 2


def waiting(x):
    while Path("hold").exists():
        Path("reached").touch()
        time.sleep(0.05)
    return x * 2


def samples(info, device, dtype, requires_grad, **kwargs):
    yield SampleInput(make_tensor(5, device=device, dtype=dtype, requires_grad=requires_grad))


def no_samples(*args, **kwargs):
    raise KeyError("a mistake in the sample function")


FUNCTIONS = (doubled, wrong_when_even, waiting, wrong_with_an_option, crashing, crashing_the_reference)
ops = [
    OpInfo(each.__name__, op=each, dtypes=floating_types(), sample_inputs_func=samples) for each in FUNCTIONS
]
broken = OpInfo("broken", op=doubled, dtypes=floating_types(), sample_inputs_func=no_samples)
