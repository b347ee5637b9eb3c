"""The scalar that backward starts from."""

import numbers
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from autotest._models.batches import tensors_in
from autotest._models.mesh import Place, Role
from autotest._program.replay import shard
from autotest._proxy.running import UsageError
from autotest.placement import chunk


def _whole(tensor: Any) -> Any:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _own_loss(output: Any) -> torch.Tensor | None:
    if isinstance(output, torch.Tensor):
        return output if output.ndim == 0 and output.is_floating_point() else None
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return named if isinstance(named, torch.Tensor) else None


def checked_loss(loss: Any, rule: str = "the loss must be a tensor with one element") -> torch.Tensor:
    if isinstance(loss, torch.Tensor) and loss.numel() == 1:
        return loss
    got = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else repr(loss)[:80]
    raise UsageError(f"check_model: {rule}, got {got}")


def returned_loss(loss: Any, function: str) -> torch.Tensor | None:
    """What the user's step has returned, as a tensor without dimensions."""
    if loss is None:
        return None
    loss = torch.tensor(float(loss)) if isinstance(loss, numbers.Real) else loss
    return checked_loss(loss, f"{function} must return the loss as one number, or None").detach().reshape(())


@dataclass(frozen=True)
class Loss:
    """The user's function; or else the output's own loss; or else its mean under random weights."""

    function: Callable[[Any], Any] | None

    def is_made_up(self, output: Any) -> bool:
        return not self.function and _own_loss(output) is None

    def of(self, output: Any, shapes: Mapping[str, list[int]], place: Place, rows: int) -> torch.Tensor:
        """`shapes` has those of the plain model's outputs, by path. The model ran on `rows` rows."""
        if not self.is_made_up(output):
            return _whole(self.function(output) if self.function else _own_loss(output))
        terms = [
            _weighted_mean(_whole(leaf), path, shapes.get(path, list(leaf.shape)), place, rows)
            for path, leaf in tensors_in(output)
            if leaf.is_floating_point() and leaf.numel()
        ]
        return sum(terms, torch.zeros(()))


def _weighted_mean(local: torch.Tensor, path: str, shape: list[int], place: Place, rows: int) -> torch.Tensor:
    """Equal weights would hide many a wrong gradient. A rank takes those of the shard that it has."""
    # NumPy's generator, since one of torch's would be taken for the model's own draws.
    weights = torch.as_tensor(
        np.random.default_rng(zlib.crc32(path.encode())).standard_normal(shape, np.float32)
    )
    share = 1 / weights.numel()
    for axis, index in place if weights.ndim == local.ndim else ():
        cut = next((dim for dim, size in enumerate(weights.shape) if size != local.shape[dim]), None)
        if cut is None or axis.size == 1 or axis.role == Role.COPIES:
            continue
        if axis.role == Role.CONTEXT and cut == 0 and rows and len(weights) % (rows * axis.size) == 0:
            weights = weights.unflatten(0, (rows, axis.size, -1))[:, index].flatten(0, 1)  # flattened tokens
        else:
            held = [range(size) for size in weights.shape]
            weights = shard(weights, [*held[:cut], chunk(held[cut], axis.size, index), *held[cut + 1 :]])
        share *= axis.size if axis.splits_batch else 1  # the parts' gradients will be averaged
    if weights.shape != local.shape:  # the comparison of the output reports that
        return local.mean()
    return (local * weights.to(local.device)).sum() * share
