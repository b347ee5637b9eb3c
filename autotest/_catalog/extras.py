"""Ops that the dual `torch` has and torch lacks.

Each is written in torch ops, so it runs on either side. Repro scripts copy the source, so a function here
uses nothing but `torch` and builtins.
"""

from collections.abc import Callable

import torch


def broadcast_like(
    x: torch.Tensor, like: torch.Tensor, broadcast_axes: list[int] | None = None
) -> torch.Tensor:
    """`x` expanded to the shape of `like`. If `x` has fewer dimensions, the named axes are inserted first."""
    if broadcast_axes is not None:
        if any(not -like.dim() <= axis < like.dim() for axis in broadcast_axes):
            raise IndexError(f"broadcast_axes={broadcast_axes} is out of range for shape {tuple(like.shape)}")
        if x.dim() < like.dim():
            for axis in sorted(axis % like.dim() for axis in broadcast_axes):
                x = x.unsqueeze(axis)
    if torch.broadcast_shapes(x.shape, like.shape) != like.shape:
        raise RuntimeError(f"shape {tuple(x.shape)} cannot be expanded to {tuple(like.shape)}")
    # Unlike `expand`, this gives a tensor of its own, which the target can lay out after `like`.
    return torch.where(torch.ones_like(like, dtype=torch.bool), x, x)


EXTRA_OPS: dict[str, Callable[..., torch.Tensor]] = {"broadcast_like": broadcast_like}
