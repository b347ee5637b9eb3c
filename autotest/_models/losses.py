"""The scalar that backward starts from, and each rank's part of the batch."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from autotest._program.replay import shard
from autotest._program.tree import leaves, map_leaves
from autotest._proxy.running import UsageError
from autotest.placement import chunk


@dataclass(frozen=True)
class Axis:
    """One of the mesh's, as this rank sees it."""

    name: str
    size: int
    index: int
    splits_batch: bool = False


def batch_of_rank(inputs: Any, axis: Axis | None) -> Any:
    """Tensors as long as the first are split on dimension 0. Others, such as shared positions, stay whole."""
    if axis is None:
        return inputs
    sizes = [len(leaf) for _, leaf in leaves(inputs) if isinstance(leaf, torch.Tensor) and leaf.ndim]
    if not sizes or sizes[0] % axis.size:
        raise UsageError(
            f"check_model: the batch has {sizes[0] if sizes else 'no'} rows, which the {axis.size} ranks of "
            f"axis {axis.name} cannot share evenly; the mean of their means would not be the batch's mean"
        )

    def own(leaf: Any) -> Any:
        is_batch = isinstance(leaf, torch.Tensor) and leaf.ndim and len(leaf) == sizes[0]
        return leaf.chunk(axis.size)[axis.index] if is_batch else leaf

    return map_leaves(own, inputs)


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _named_loss(output: Any) -> Any:
    return output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)


@dataclass(frozen=True)
class Loss:
    """The user's function; or else the output's own `loss`; or else its mean under random weights."""

    function: Callable[[Any], Any] | None

    def of_plain(self, output: Any) -> torch.Tensor:
        loss = self.of_rank(output, {}, [])
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            got = (
                f"a tensor of shape {tuple(loss.shape)}"
                if isinstance(loss, torch.Tensor)
                else repr(loss)[:80]
            )
            raise UsageError(f"check_model: the loss must be a tensor with one element, got {got}")
        return loss

    def of_rank(self, output: Any, shapes: Mapping[str, list[int]], axes: list[Axis]) -> torch.Tensor:
        """`shapes` has those of the plain model's outputs, by path."""
        if self.function or isinstance(_named_loss(output), torch.Tensor):
            return _whole(self.function(output) if self.function else _named_loss(output))
        terms = [
            _weighted_mean(_whole(leaf), path, shapes.get(path, list(leaf.shape)), axes)
            for path, leaf in leaves(output)
            if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.numel()
        ]
        return sum(terms, torch.zeros(()))


def _weighted_mean(local: torch.Tensor, path: str, shape: list[int], axes: list[Axis]) -> torch.Tensor:
    """Equal weights would hide many a wrong gradient. A rank takes those of the shard that it has."""
    weights = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(path.encode())))
    share = 1 / weights.numel()
    for axis in sorted(axes, key=lambda each: not each.splits_batch):
        cut = next((dim for dim, size in enumerate(weights.shape) if size != local.shape[dim]), None)
        if cut is not None and axis.size > 1:
            held = [range(size) for size in weights.shape]
            weights = shard(weights, [*held[:cut], chunk(held[cut], axis.size, axis.index), *held[cut + 1 :]])
            share *= axis.size if axis.splits_batch else 1  # the ranks' gradients will be averaged
    return (local * weights.to(local.device)).sum() * share
