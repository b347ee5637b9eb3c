"""Move each element of a step's operands by a rounding or so, in directions that differ for each trial."""

import torch

from autotest._oracle.tensors.assembly import Whole
from autotest._oracle.tensors.closeness import compact, epsilon, in_blocks, margin, size_of
from autotest._program.replay import is_inexact

_MIXERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)  # odd, with bits that look random


def perturb(whole: Whole, precision: torch.dtype, trial: int, seed: int) -> torch.Tensor | None:
    """How far each element moves, in units of `margin(precision)`. Integers do not move.

    In even trials equal elements move alike, so that ties stay ties and a maximum still equals its element.
    Odd ones add what is particular to ranks: each element, each shard and each term errs on its own.
    """
    value = whole.value
    if not is_inexact(value.dtype):
        return None
    generator = torch.Generator().manual_seed(seed + (trial << 20))
    salt = 2 * (trial * _MIXERS[1] % 2**62)
    count = whole.layout.count_along("split")
    shards = whole.shard_numbers() if trial % 2 and count > 1 else None
    sides = torch.randint(2, (count,), generator=generator) - 0.5
    # A sum of several terms rounds on the way in their own dtype, also for a step that then widens it.
    share_of_terms = max(0.5, epsilon(value.dtype) / margin(precision) * (len(whole.roundings) > 1))

    def moves(
        block: torch.Tensor,
        shard: torch.Tensor | None,
        terms: torch.Tensor | None,
        drift: torch.Tensor | None,
    ) -> torch.Tensor:
        wide = block.to(torch.complex128 if block.is_complex() else torch.float64).resolve_conj()
        parts = torch.view_as_real(wide) if block.is_complex() else wide.unsqueeze(-1)
        reach = size_of(parts)
        if trial % 2 == 0:
            bits = parts.contiguous().view(torch.int64)
            bits = (bits ^ (bits >> 29) ^ salt) * _MIXERS[0]
            chance = ((bits ^ (bits >> 32)) * _MIXERS[1]).double() / 2**63
        else:
            chance = torch.rand(parts.shape, generator=generator, dtype=torch.float64) * 2 - 1
            if terms is not None:
                reach = torch.maximum(reach, terms.unsqueeze(-1) * share_of_terms)
            if drift is not None:
                reach = torch.maximum(reach, drift.unsqueeze(-1) * (2 / margin(precision)))
        direction = torch.copysign(0.5 + chance.abs() / 2, chance)
        if shard is not None:
            direction = (direction + sides[shard.long()].unsqueeze(-1) * 2) * (2 / 3)
        moved = torch.copysign(compact(reach * direction.abs(), value.dtype), direction.float())
        return torch.view_as_complex(moved) if block.is_complex() else moved.squeeze(-1)

    return in_blocks(moves, value, shards, whole.size_of_terms, whole.drift)


def perturbed(whole: Whole, moves: torch.Tensor | None, scale: float) -> torch.Tensor:
    """The operand in the widest dtype, moved by `scale` times what `perturb` gave."""
    if moves is None:
        return whole.value
    exact = whole.exact()
    return in_blocks(lambda block, move: block + move.to(block.dtype) * scale, exact, moves)
