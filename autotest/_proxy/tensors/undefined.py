"""Both sides go on with zeros for the elements of a result that mean nothing, so all ranks have the same."""

from typing import Any

import torch

from autotest._core.objects.tree import leaves
from autotest._oracle.rules import Rule, rule_arguments
from autotest._program.replay import shard
from autotest._program.steps import Call, Var
from autotest.placement import share_of
from autotest.targets.protocol import Target


def zero_on_reference(
    rule: Rule, step: Call, result: Any, inputs: dict[Var, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Returns masks of those elements, by their tensor's path in the result."""
    assert rule.undefined
    args, kwargs = rule_arguments(step, inputs)
    masks = {}
    for (path, leaf), mask in zip(leaves(result), rule.undefined(result, *args, **kwargs), strict=True):
        if mask is not None and mask.any():
            masks[path] = mask
            if not rule.aliases:
                leaf.data.masked_fill_(mask, 0)
    return masks


def zeros_like(target: Target, tensor: Any) -> Any:
    return target.copy(tensor, torch.zeros_like(target.read(tensor).local))


def zeroed_on_target(target: Target, tensor: Any, mask: torch.Tensor, rank: int) -> Any:
    """A copy of one of the target's results. A malformed one stays as it is, for the judge."""
    piece = target.read(tensor)
    share = share_of(piece.layout, tuple(piece.shape), rank)
    if share is None or piece.shape != mask.shape or piece.local.shape != share.shape:
        return tensor
    return target.copy(tensor, piece.local.detach().masked_fill(shard(mask, share.indices), 0))
