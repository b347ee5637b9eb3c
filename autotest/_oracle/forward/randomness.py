"""Tests of a random op's distribution, from repeated draws of the target and of the reference.

A draw gets a score. If both sides have the same distribution, the difference between a target's score
and a reference's is symmetric about zero, however the elements depend on each other. For independent
symmetric differences D, Hoeffding's inequality gives P(|sum D| >= t * sqrt(sum D^2)) <= 2 exp(-t^2 / 2)
at any sample size. With t = 8 that is 2.6e-14 for each of at most 18 statistics of one result.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import torch

from autotest._oracle.rules import Support
from autotest._oracle.tensors.closeness import Strictness, differing, epsilon, size_of

CERTAIN = 8.0
# How many draws each round takes, and the t above which there is another round, with new draws.
ROUNDS = ((32, 2.6), (256, 3.7), (2048, CERTAIN))
PILOT = 32  # draws of the reference that set the thresholds
_QUANTILES = (0.0, 0.15, 0.5, 0.85, 1.0)


@dataclass
class Statistic:
    """A score is the sum of `weights` times a yes or no for each element, or for each pair of elements."""

    t: float
    message: str
    first: torch.Tensor  # positions
    second: torch.Tensor | None  # if given, the question is whether both are on the same side
    thresholds: torch.Tensor  # one row for each of `first` and `second`
    weights: torch.Tensor

    def example(self, target: torch.Tensor, reference: torch.Tensor) -> str:
        """The one question whose answers differ most."""
        columns = self.first[None] if self.second is None else torch.stack([self.first, self.second])
        actual, expected = (
            _answers(draws, columns, self.thresholds).mean(0) for draws in (target, reference)
        )
        at = int((actual - expected).abs().argmax())
        question = (
            "two elements fall on the same side"
            if self.second is not None
            else f"an element exceeds {self.thresholds[0, at]:.4g}"
        )
        return f"for instance, how often {question}: expected {expected[at]:.0%}, actual {actual[at]:.0%}"


def _answers(draws: torch.Tensor, columns: torch.Tensor, thresholds: torch.Tensor) -> torch.Tensor:
    above = (draws[:, columns] > thresholds).sum(1)
    return (above == 1 if len(columns) == 1 else above != 1).float()


def describe_support(support: Support, shape: Any, position: int) -> str:
    low, high, *only = (
        torch.as_tensor(bound, dtype=torch.float64).expand(shape).reshape(-1)[position].item()
        for bound in (support.low, support.high, *support.only)
    )
    if only or low == high:
        return " or ".join(f"{value:g}" for value in only or [low])
    number = "a whole number" if support.whole else "a number"
    return f"{number} from {low:g} to {high:g}"


def outside_support(
    draws: torch.Tensor,
    support: Support,
    shape: Any,
    positions: torch.Tensor,
    of_terms: Support | None = None,
) -> torch.Tensor:
    """Which of `draws`, a row for each draw of the elements at flat `positions`, the op cannot give.

    If the input is a pending sum, each term is rounded on its own. `of_terms` is the support for their size.
    """

    def at_positions(bound: Any) -> torch.Tensor:
        return torch.as_tensor(bound, dtype=torch.float64).expand(shape).reshape(-1)[positions]

    values = (draws.real if draws.is_complex() else draws).double()
    outside = (values < at_positions(support.low)) | (values > at_positions(support.high))
    if support.whole:
        outside |= values != values.round()
    if support.only and not draws.is_complex():
        options = [at_positions(value).expand(values.shape) for value in support.only]
        sizes = [
            size_of(at_positions(value)).expand(values.shape) * 4 for value in (of_terms or support).only
        ]
        pairs = zip(options, sizes, strict=True)
        misses = [differing(values, value, draws.dtype, Strictness(), size) for value, size in pairs]
        outside |= torch.stack(misses).all(0)
    return outside


def strongest_statistic(
    target: torch.Tensor, reference: torch.Tensor, pilot: torch.Tensor, shards: list[int], dtype: torch.dtype
) -> Statistic:
    """The first three have a row for each draw. Their columns are the shards' elements, `shards` of each."""
    target, reference, pilot = (
        draws.nan_to_num(nan=1e30, posinf=1e30, neginf=-1e30) for draws in (target, reference, pilot)
    )
    count = target.shape[1]
    ordered = pilot.sort(0).values
    levels = torch.stack([ordered[round(q * (len(pilot) - 1))] for q in _QUANTILES])
    # The two sides may round the same draw differently, so no threshold sits right on a drawn value.
    margin = max(8 * epsilon(dtype), 1e-3) * (levels[1].abs() + levels[-2].abs() + levels.abs()) + 1e-300
    margin = margin if dtype.is_floating_point or dtype.is_complex else torch.full_like(margin, 0.5)
    thresholds = torch.cat([levels[:1] - margin[:1], levels + margin]).reshape(-1)
    first = torch.arange(count).repeat(len(_QUANTILES) + 1)
    above = [_answers(draws, first[None], thresholds) for draws in (target, reference)]
    tails = torch.tensor([-1.0, -1, -1, 0, 1, 1]).repeat_interleave(count)
    found = [
        Statistic(
            t,
            "the draws have another distribution than the reference's",
            first,
            None,
            thresholds[None],
            weights,
        )
        for t, weights in _statistics(above[0] - above[1], [torch.ones(len(first)), tails])
    ]
    starts = [0, *itertools.accumulate(shards)]
    pairs = [
        torch.arange(min(shards[a], shards[b])) + torch.tensor([[starts[a]], [starts[b]]])
        for a, b in itertools.combinations(range(len(shards)), 2)
        if a == 0 or b == a + 1
    ]
    if pairs and max(each.t for each in found) < CERTAIN:
        both = torch.cat(pairs, 1)
        centre = (pilot.clamp(ordered[1], ordered[-2]).mean(0) + margin[2] / 8)[both]
        agree = [_answers(draws, both, centre) for draws in (target, reference)]
        message = "the shards are not independent: elements at the same place of different shards go together"
        found += [
            Statistic(t, message, both[0], both[1], centre, weights)
            for t, weights in _statistics(agree[0] - agree[1], [torch.ones(both.shape[1])])
        ]
    return max(found, key=lambda each: each.t)


def _statistics(differences: torch.Tensor, fixed: list[torch.Tensor]) -> list[tuple[float, torch.Tensor]]:
    """t under each of the `fixed` weights, and under weights learnt from one third of the draws."""
    third = len(differences) // 3
    learnt = differences[:third].mean(0)
    scored = [(differences @ weights, weights) for weights in fixed] + [
        (differences[third:] @ learnt, learnt)
    ]
    return [
        (float(scores.sum().abs() / scores.norm().clamp(min=1e-30)), weights) for scores, weights in scored
    ]
