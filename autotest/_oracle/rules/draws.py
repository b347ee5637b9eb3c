"""What random ops can give: each element's support, and what must hold of a whole draw."""

import math
from typing import Any

import torch

from autotest._oracle.rules.elements import require_below, rounding_of
from autotest._oracle.rules.rule import Support


def bernoulli(input: torch.Tensor, p: Any = None, **_: Any) -> Support:
    chance = torch.as_tensor(input if p is None else p)
    return Support(low=chance >= 1, high=chance > 0, whole=True)


def bernoulli_in_place(input: torch.Tensor, p: Any = 0.5, **_: Any) -> Support:
    return bernoulli(input, p)


def binomial(count: torch.Tensor, prob: torch.Tensor, *_: Any, **__: Any) -> Support:
    return Support(low=count * (prob >= 1), high=count * (prob > 0), whole=True)


def poisson(input: torch.Tensor, *_: Any, **__: Any) -> Support:
    return Support(0, torch.where(input > 0, math.inf, 0), whole=True)


def dropout(input: torch.Tensor, p: float = 0.5, *_: Any, **__: Any) -> Support:
    input = input.real.double()
    kept = input / (1 - p) if p < 1 else input * 0
    return Support(only=(kept,) if p == 0 else (kept, input * 0))


def uniform(tensor: torch.Tensor, a: float = 0, b: float = 1, *_: Any, **named: Any) -> Support:
    return Support(*torch.tensor([named.get("from", a), named.get("to", b)], dtype=tensor.dtype.to_real()))


def truncated(
    tensor: torch.Tensor, mean: float = 0, std: float = 1, a: float = -2, b: float = 2, *_: Any, **__: Any
) -> Support:
    return uniform(tensor, a, b)


def randint(input: torch.Tensor, *bounds: Any, **named: Any) -> Support:
    given = [*bounds, *(named[name] for name in ("low", "from", "high", "to") if name in named)]
    low, high = [0, *given][-2:] if given else (0, None)
    return Support(low, math.inf if high is None else high - 1, whole=True)


def normal(mean: Any = 0.0, std: Any = 1.0, *_: Any, **__: Any) -> Support:
    """With no spread, a draw is its mean."""
    mean, reach = torch.as_tensor(mean).real, torch.where(torch.as_tensor(std) == 0, 0, math.inf)
    return Support(mean - reach, mean + reach) if mean.dtype is torch.float32 else Support()


def rrelu(input: torch.Tensor, lower: float = 1 / 8, upper: float = 1 / 3, *_: Any, **__: Any) -> Support:
    ends = torch.stack([input.double() * lower, input.double() * upper]).where(input <= 0, input)
    slack = (ends.abs().amax(0) * 4 * rounding_of(input.dtype)).nan_to_num(posinf=0)
    return Support(ends.amin(0) - slack, ends.amax(0) + slack)


def rrelu_slope(result: torch.Tensor, input: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return (result.double() / input.double()).where((input < 0) & input.isfinite(), 1)


def rrelu_gradient(
    actual: Any,
    expected: Any,
    source: Any,
    result: Any,
    input: Any,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    *_: Any,
    **__: Any,
) -> torch.Tensor:
    """Where the result does not show the slope, as at zero, it may be any that can be drawn."""
    slope, slack = actual / expected, 4 * rounding_of(actual.dtype)
    hidden = ((source == 0) | source.isneginf() | source.isnan()) & bool(training)
    return torch.where(hidden & (slope >= lower - slack) & (slope <= upper + slack), actual, expected)


def multinomial(input: torch.Tensor, *_: Any, **__: Any) -> Support:
    return Support(0, input.shape[-1] - 1, whole=True)


def check_multinomial(
    result: torch.Tensor, input: torch.Tensor, num_samples: int, replacement: bool = False, **_: Any
) -> None:
    require_below(result, input.shape[-1])
    possible = (input.gather(-1, result) > 0).sum(-1)
    # Asked for more classes than are possible, torch fills up with the others.
    due = (input > 0).sum(-1).clamp(max=num_samples) if not replacement else num_samples
    assert (possible >= due).all(), f"expected no class of probability zero, actual {result.tolist()}"
    repeated = not replacement and (result.sort().values.diff() == 0).any()
    assert not repeated, f"expected distinct classes without replacement, actual {result.tolist()}"


def check_gumbel_softmax(
    result: torch.Tensor, logits: Any, tau: float = 1, hard: bool = False, eps: Any = None, dim: int = -1
) -> None:
    slack, sound = 16 * rounding_of(result.dtype), logits.double().softmax(dim).isfinite()
    totals = result.double().sum(dim, keepdim=True).expand(result.shape)[sound]
    assert ((totals - 1).abs() <= slack).all(), f"expected sums of 1, actual {totals.unique().tolist()}"
    strays = result[sound & ((result - result.round()).abs() > slack)].tolist() if hard else []
    assert not strays, f"expected only 0 and 1, actual {strays[0]}"


def is_soft(logits: Any, tau: float = 1, hard: bool = False, *_: Any, **__: Any) -> bool:
    return not hard
