"""DTensor's factories, each as a function of a tensor whose shape, dtype and layout it is to give its own.

A script copies those that it uses, so they need only torch.
"""

from typing import Any

import torch
from torch.distributed.tensor import DTensor


def made_like(like: Any, name: str, *more: Any) -> torch.Tensor:
    if not isinstance(like, DTensor):
        return getattr(torch, name)(like.shape, *more, dtype=like.dtype)
    layout = {"device_mesh": like.device_mesh, "placements": like.placements}
    return getattr(torch.distributed.tensor, name)(like.shape, *more, dtype=like.dtype, **layout)


def ones(like: Any) -> torch.Tensor:
    return made_like(like, "ones")


def zeros(like: Any) -> torch.Tensor:
    return made_like(like, "zeros")


def full(like: Any) -> torch.Tensor:
    return made_like(like, "full", 3)


def empty(like: Any) -> torch.Tensor:
    return made_like(like, "empty")


def rand(like: Any) -> torch.Tensor:
    return made_like(like, "rand")


def randn(like: Any) -> torch.Tensor:
    return made_like(like, "randn")
