"""The process-wide generators of torch, NumPy and `random`, which user code draws from."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_everything(text: str) -> int:
    seed = zlib.crc32(text.encode())
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    return seed


@contextmanager
def rewinding(with_torch: bool = True) -> Iterator[None]:
    """Afterwards the generators are as they were before."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if with_torch:
            torch.set_rng_state(states[2])
