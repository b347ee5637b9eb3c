"""Tensors between rank 0 and the others, as bytes on the CPU, so that any dtype travels on gloo."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from autotest._oracle.trace import dtype_name


def description(tensor: torch.Tensor) -> list[Any]:
    return [dtype_name(tensor.dtype), list(tensor.shape)]


def _as_bytes(tensor: torch.Tensor, length: int) -> torch.Tensor:
    raw = torch.zeros(length + 16, dtype=torch.uint8)
    _from_bytes(raw, description(tensor)).copy_(tensor.detach())
    return raw


def _length(described: list[Any]) -> int:
    return math.prod(described[1]) * getattr(torch, described[0]).itemsize


def _from_bytes(raw: torch.Tensor, described: list[Any]) -> torch.Tensor:
    return raw[: _length(described)].view(getattr(torch, described[0])).view(described[1])


def gather(tensor: torch.Tensor, descriptions: Sequence[list[Any]]) -> list[torch.Tensor]:
    """Every rank's tensor on rank 0, and nothing elsewhere."""
    raw = _as_bytes(tensor, max(map(_length, descriptions)))
    received = [torch.empty_like(raw) for _ in descriptions] if dist.get_rank() == 0 else None
    dist.gather(raw, received)
    return [_from_bytes(*pair) for pair in zip(received or (), descriptions, strict=False)]


def take_from_rank_0(tensor: torch.Tensor) -> None:
    raw = _as_bytes(tensor, _length(description(tensor)))
    dist.broadcast(raw, 0)
    tensor.data.copy_(_from_bytes(raw, description(tensor)))
