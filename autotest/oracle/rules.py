"""The table of ops that have no single right answer. A rule checks something else; it never skips."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from autotest.oracle.closeness import Strictness, differing


@dataclass(frozen=True)
class Support:
    """The values that each element of a random result may take."""

    low: Any = -math.inf
    high: Any = math.inf
    whole: bool = False
    only: tuple[torch.Tensor, ...] = ()


@dataclass(frozen=True)
class Rule:
    compare: Callable[..., None] | None = None  # like `dual(compare=...)`, for results that differ
    support: Callable[..., Support] | None = None  # from the call's arguments
    masks: bool = False  # multiplies its input by a random mask, which backward must use too
    plain_gradient: bool = False  # is random, but its gradient does not depend on the draw
    uninitialised: bool = False  # only the metadata means anything


def _require_equal(actual: torch.Tensor, expected: torch.Tensor, what: str) -> None:
    wrong = differing(actual, expected, expected.dtype, Strictness())
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{what}: at index {at}, expected {expected[at].item()}, actual {actual[at].item()}"
        )


def _require_pointing(source: torch.Tensor, dim: int, indices: torch.Tensor, values: torch.Tensor) -> None:
    """Any of several equal elements may be named, but each only once."""
    source = source.reshape(source.shape or 1)
    if indices.ndim < source.ndim:
        indices, values = indices.unsqueeze(dim), values.unsqueeze(dim)
    if outside := indices[(indices < 0) | (indices >= source.shape[dim])].tolist():
        raise AssertionError(f"expected indices below {source.shape[dim]}, actual {outside[0]}")
    _require_equal(source.gather(dim, indices), values, "the elements that the indices point to")
    if (indices.sort(dim).values.diff(dim=dim) == 0).any():
        raise AssertionError(f"expected distinct indices, actual {indices.tolist()}")


def _selection(actual: Any, expected: Any, input: torch.Tensor, dim: int = -1, *_: Any, **__: Any) -> None:
    if isinstance(expected, torch.Tensor):
        return _require_equal(actual, expected, "the value")
    _require_equal(actual[0], expected[0], "the values")
    return _require_pointing(input, dim, actual[1], actual[0])


def _kthvalue(
    actual: Any, expected: Any, input: torch.Tensor, k: int, dim: int = -1, *_: Any, **__: Any
) -> None:
    _selection(actual, expected, input, dim)


def _topk(
    actual: Any,
    expected: Any,
    input: Any,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    **_: Any,
) -> None:
    got, due = (each[0] if sorted else each[0].sort(dim).values for each in (actual, expected))
    _require_equal(got, due, "the values")
    _require_pointing(input, dim, actual[1], actual[0])


def _sort(
    actual: Any, expected: Any, input: Any, dim: int = -1, *_: Any, stable: bool = False, **__: Any
) -> None:
    _selection(actual, expected, input, dim)
    if stable:
        _require_equal(actual[1], expected[1], "the indices of a stable sort")


def _argsort(actual: Any, expected: Any, input: Any, dim: int = -1, *rest: Any, **options: Any) -> None:
    values = input.gather(dim, expected)
    _sort((values, actual), (values, expected), input, dim, stable=options.get("stable", any(rest[1:])))


def _bernoulli(input: torch.Tensor, p: Any = None, **_: Any) -> Support:
    chance = torch.as_tensor(input if p is None else p)
    return Support(low=chance >= 1, high=chance > 0, whole=True)


def _dropout(input: torch.Tensor, p: float = 0.5, *_: Any, **__: Any) -> Support:
    kept = input.double() / (1 - p) if p < 1 else input * 0
    return Support(only=(kept,) if p == 0 else (kept, input * 0))


def _uniform(tensor: torch.Tensor, a: float = 0, b: float = 1, *_: Any, **named: Any) -> Support:
    return Support(*torch.tensor([named.get("from", a), named.get("to", b)], dtype=tensor.dtype.to_real()))


def _randint(input: torch.Tensor, *bounds: int, **named: Any) -> Support:
    given = [*bounds, *(named[name] for name in ("low", "from", "high", "to") if name in named)]
    low, high = [0, *given][-2:] if given else (0, None)
    return Support(low, math.inf if high is None else high - 1, whole=True)


def _multinomial(input: torch.Tensor, *_: Any, **__: Any) -> Support:
    return Support(0, input.shape[-1] - 1, whole=True)


def _draws(support: Callable[..., Support] | Support) -> Rule:
    return Rule(support=support if callable(support) else lambda *_, **__: support, plain_gradient=True)


def _all(names: str, rule: Rule, home: str = "torch") -> dict[str, Rule]:
    return {f"{home}.{name}": rule for name in names.split()}


_FUNCTIONAL = "torch.nn.functional"

RULES: dict[str, Rule] = {
    # Ties, whose order torch leaves open. It documents the first for `max`, `min` and `argmax`.
    **_all("median nanmedian mode", Rule(_selection)),
    "torch.kthvalue": Rule(_kthvalue),
    "torch.topk": Rule(_topk),
    "torch.sort": Rule(_sort),
    "torch.argsort": Rule(_argsort),
    # Random ops. Those not listed still get every check but the support.
    **_all("bernoulli bernoulli_", _draws(_bernoulli)),
    **_all("dropout dropout_ feature_dropout feature_dropout_", Rule(support=_dropout, masks=True)),
    **_all("dropout dropout1d dropout2d dropout3d", Rule(support=_dropout, masks=True), _FUNCTIONAL),
    **_all("alpha_dropout alpha_dropout_ feature_alpha_dropout feature_alpha_dropout_", Rule(masks=True)),
    **_all("alpha_dropout feature_alpha_dropout", Rule(masks=True), _FUNCTIONAL),
    **_all("randn_like normal normal_ Tensor.cauchy_ nn.init.normal_", _draws(Support())),
    **_all("Tensor.uniform_ nn.init.uniform_", _draws(_uniform)),
    **_all("Tensor.exponential_ Tensor.log_normal_", _draws(Support(low=0))),
    **_all("randint_like Tensor.random_", _draws(_randint)),
    "torch.rand_like": _draws(Support(0, 1)),
    "torch.poisson": _draws(Support(low=0, whole=True)),
    "torch.Tensor.geometric_": _draws(Support(low=1, whole=True)),
    "torch.multinomial": _draws(_multinomial),
    # Uninitialised memory.
    **_all(
        "empty empty_like empty_strided empty_permuted Tensor.new_empty Tensor.new_empty_strided",
        Rule(uninitialised=True),
    ),
}
_NO_RULE = Rule()


def rule_for(op: str) -> Rule:
    return RULES.get(op, _NO_RULE)
