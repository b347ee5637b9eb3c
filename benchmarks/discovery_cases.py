"""What `discovery.py` runs on the ranks: tests that name no layout, each stopped at its first sighting."""

import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from autotest import autotest, choice_tensor, random, random_tensor, torch
from autotest._draw.aims import UNIFORM
from autotest._draw.choices import Choices, Kind, Recipe
from autotest._engine.search import loop, plans

F = torch.nn.functional
MOST_CASES = 100


def size() -> Any:
    return random(1, 9)


def vector(*sizes: Any, **options: Any) -> Any:
    return random_tensor(1, *(sizes or [size()]), **options)


def cross_entropy() -> Any:
    n, classes = size(), size()
    return F.cross_entropy(random_tensor(2, n, classes), choice_tensor([-100, *range(classes)], n))


def write_through_a_slice() -> Any:
    x = vector()
    x[:2].zero_()
    return x


def batch_norm() -> Any:
    n = size()
    mean, variance = vector(n, requires_grad=False), vector(n, low=0.5, requires_grad=False)
    return F.batch_norm(random_tensor(2, size() + 1, n), mean, variance, training=True)


def index_add() -> Any:
    n, k = size(), size()
    return vector(n).index_add_(0, vector(k, low=0, high=n, dtype=int), vector(k))


def eigh() -> Any:
    w, _ = torch.linalg.eigh(random_tensor(3, structure="hermitian"))
    return (w * w).sum()


def matrix() -> Any:
    return random_tensor(2, size(), size())


# By target and bug: the test's body, and the kind and op of the finding.
ALL_BUGS: dict[str, dict[str, tuple[Callable[[], Any], str, str]]] = {
    "dtensor": {
        "mse_loss": (lambda: F.mse_loss(vector(n := size()), vector(n)), "gradient", "mse_loss"),
        "cross_entropy": (cross_entropy, "value", "cross_entropy"),
        "vector @ matrix": (lambda: vector(k := size()) @ random_tensor(2, k, size()), "shape", "matmul"),
        "conv1d": (
            lambda: F.conv1d(random_tensor(3, size(), c := size(), size()), random_tensor(3, size(), c, 1)),
            "shape",
            "conv1d",
        ),
        "norm, then sum": (lambda: matrix().norm(dim=0).sum(), "value", "sum"),
        "item": (lambda: vector().sum().item(), "value", "item"),
        "write through a slice": (write_through_a_slice, "value", "zero_"),
        "batch_norm": (batch_norm, "value", "batch_norm"),
        "index_add_": (index_add, "shape", "index_add_"),
        "topk twice": (lambda: random_tensor(2, size() + 1, size()).topk(random(1, 3), 0), "shape", "topk"),
        "argmax of ties": (lambda: matrix().argmax(), "value", "argmax"),
        "max of NaN": (lambda: vector(nonfinite=True).max(), "value", "max"),
        "fill_": (lambda: vector().fill_(5), "value", "fill_"),
        "add of integers": (lambda: vector(n := size(), dtype=int) + vector(n, dtype=int), "dtype", "add"),
        "vector_norm": (lambda: torch.linalg.vector_norm(vector(), float("inf")), "value", "vector_norm"),
        "bernoulli": (lambda: torch.bernoulli(vector(low=0, high=1)), "random", "bernoulli"),
        "argmax of an empty shard": (lambda: vector().argmax(), "desync", "argmax"),
        "unflatten of nothing": (
            lambda: random_tensor(2, size(), random(0, 5)).unflatten(1, (2, 0, 0, 0)),
            "hang",
            "unflatten",
        ),
    },
    "paddle": {
        "eigh": (eigh, "gradient", "eigh"),
        "mean": (lambda: vector().mean(), "value", "mean"),
        "reshard": (lambda: matrix().to_global().to_global(), "crash", "to_global"),
    },
    "oneflow": {
        "sum, then long": (lambda: vector().sum().long(), "value", "long"),
        "move": (lambda: matrix().to_global().to_global(), "crash", "to_global"),
    },
}
BUGS = ALL_BUGS[os.environ.get("TARGET", "dtensor")]


def uniform_pick(self: Choices, name: str, kind: Kind, count: int, *_: Any, pick: Any = Choices.pick) -> int:
    """Each size, layout and argument is as likely as any other, and elements are uniform."""
    return pick(self, name, kind, count, (lambda: UNIFORM) if kind is Kind.STYLE else None)


def one_after_another() -> Iterator[Recipe]:
    for attempt in itertools.count():
        yield Recipe(attempt)


@pytest.fixture
def bug(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Callable[[], Any]:
    body, kind, op = BUGS[request.param]
    is_uniform = os.environ["DRAWING"] == "uniform"

    def until_found() -> plans.Plan:
        plan: Any = one_after_another() if is_uniform else plans.default_plan()
        outcome = None
        while not (outcome and any(each.kind == kind and each.op.endswith(op) for each in outcome.findings)):
            outcome = yield plan.send(outcome)

    if is_uniform:
        monkeypatch.setattr(Choices, "pick", uniform_pick)
    monkeypatch.setattr(loop, "default_plan", until_found)
    monkeypatch.setattr(loop._Loop, "_file", lambda self, each, recipe, _: self._add(each, each, [recipe]))
    return body


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 10))))
@pytest.mark.parametrize("bug", BUGS, indirect=True)
@autotest(n=MOST_CASES)
def test_bug(bug: Callable[[], Any], seed: int) -> Any:
    """A test's name and parameters are part of its seed."""
    return bug()
