"""torch tensors to and from NumPy arrays, which every framework reads. Repro scripts may copy these."""

from typing import Any

import torch

__all__ = ["from_array", "to_array"]


def to_array(tensor: torch.Tensor) -> Any:
    """A contiguous copy. NumPy has no bfloat16, so its bits travel as uint16."""
    tensor = tensor.view(torch.uint16) if tensor.dtype is torch.bfloat16 else tensor
    return tensor.numpy(force=True).copy()


def from_array(array: Any, dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.from_numpy(array.copy())
    return tensor.view(dtype) if tensor.dtype is torch.uint16 else tensor
