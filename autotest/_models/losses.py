"""The scalar that backward starts from."""

import numbers
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from autotest._program.replay import is_inexact
from autotest._proxy.tensors.running import UsageError
from autotest._recording.capture.values import tensors_in
from autotest._recording.mesh import Coordinates, Role


def _whole(tensor: Any) -> Any:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def own_loss(output: Any) -> tuple[str, torch.Tensor] | None:
    """The loss that the model has computed itself, after its path."""
    if isinstance(output, torch.Tensor):
        return ("", output) if output.ndim == 0 and output.is_floating_point() else None
    is_mapping = isinstance(output, Mapping)
    named = output.get("loss") if is_mapping else getattr(output, "loss", None)
    return ("['loss']" if is_mapping else ".loss", named) if isinstance(named, torch.Tensor) else None


def checked_loss(loss: Any, rule: str = "the loss must be a tensor with one element") -> torch.Tensor:
    if isinstance(loss, torch.Tensor) and loss.numel() == 1:
        return loss
    got = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else repr(loss)[:80]
    raise UsageError(f"check_model: {rule}, got {got}")


def is_loss(result: Any) -> bool:
    """Whether what a step has returned is one number. A single token is none."""
    if isinstance(result, torch.Tensor):
        return result.numel() == 1 and result.is_floating_point()
    return isinstance(result, numbers.Real) and not isinstance(result, numbers.Integral)


def returned_loss(loss: Any, function: str) -> torch.Tensor | None:
    """What the user's step has returned, as a tensor without dimensions."""
    if loss is None:
        return None
    loss = torch.tensor(float(loss)) if isinstance(loss, numbers.Real) else loss
    return checked_loss(loss, f"{function} must return the loss as one number, or None").detach().reshape(())


@dataclass(frozen=True)
class OutputSlice:
    """Which part of the plain model's outputs one call has computed."""

    rows: int  # of the batch that it ran on
    place: Coordinates = field(default_factory=list)
    shapes: Mapping[str, list[int]] = field(default_factory=dict)  # of the plain model's outputs, by path
    # On the plain side: by path, over how many parts of the batch the parallel output is a sum.
    terms: Mapping[str, int] = field(default_factory=dict)


class Reach(Enum):
    """Which of the model's outputs the default loss is made of."""

    ALL = auto()
    OWN_LOSS = auto()
    OTHERS = auto()  # all but its own loss


@dataclass(frozen=True)
class Loss:
    """The user's function. Or the output's own loss, plus each other output's mean under random weights."""

    function: Callable[[Any], Any] | None = None
    reach: Reach = Reach.ALL

    def of(self, output: Any, share: OutputSlice) -> torch.Tensor:
        if self.function:
            return _whole(self.function(output))
        own_path, own = own_loss(output) or (None, None)
        total = torch.zeros(()) if own is None or self.reach == Reach.OTHERS else _whole(own)
        if self.reach == Reach.OWN_LOSS or total.numel() != 1:
            return total
        # The ranks' gradients are averaged, unless the model's own loss is a sum over them.
        convention = 1 if own_path is None else share.terms.get(own_path, 1)
        for path, tensor in tensors_in(output):
            if path != own_path and tensor.requires_grad and is_inexact(tensor.dtype) and tensor.numel():
                mean = _weighted_mean(_whole(tensor), path, share)
                total = total + mean * (convention / share.terms.get(path, 1))
        return total


def _weighted_mean(local: torch.Tensor, path: str, share: OutputSlice) -> torch.Tensor:
    """Equal weights would hide many a wrong gradient. A rank takes those of the shard that it has."""
    local = local.real + 2 * local.imag if local.is_complex() else local
    shape = share.shapes.get(path, list(local.shape))
    # NumPy's generator, since one of torch's would be taken for the model's own draws.
    weights = torch.as_tensor(
        np.random.default_rng(zlib.crc32(path.encode())).standard_normal(shape, np.float32)
    )
    if weights.numel() == 1:
        weights = torch.ones_like(weights)
    for cut in (_chunk, torch.tensor_split):
        own, parts = _own_weights(weights, local.shape, share, cut)
        if own.shape == local.shape:
            return (local * own.to(local.device)).sum() * (parts / weights.numel())
    return local.mean()  # the comparison of the output reports that


def _chunk(tensor: torch.Tensor, count: int, dim: int) -> list[torch.Tensor]:
    """As DTensor cuts: 5 items in 4 chunks are 2, 2, 1, 0."""
    return [*tensor.chunk(count, dim), *[tensor.narrow(dim, 0, 0)] * count]


def _own_weights(
    weights: torch.Tensor, shape: torch.Size, share: OutputSlice, cut: Callable[..., Any]
) -> tuple[torch.Tensor, int]:
    """This call's shard of the weights, and the number of parts of the batch whose gradients are averaged."""
    parts, rows = 1, share.rows
    for axis, index in share.place if weights.ndim == len(shape) else ():
        dims = [dim for dim, size in enumerate(weights.shape) if size != shape[dim]]
        if not dims or axis.size == 1 or axis.role == Role.COPIES:
            continue
        has_rows = axis.role in (Role.DATA, Role.MICRO)
        dim = next((dim for dim in dims if has_rows and shape[dim] == rows), dims[0])
        if axis.role == Role.CONTEXT and dim == 0 and rows and len(weights) % (rows * axis.size) == 0:
            weights = weights.unflatten(0, (rows, axis.size, -1))[:, index].flatten(0, 1)  # flattened tokens
        else:
            weights = cut(weights, axis.size, dim)[index]
        parts *= axis.size if axis.splits_batch else 1
    return weights, parts
