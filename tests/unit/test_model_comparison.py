"""The comparison of `check_model`, on observations that no parallel run has made."""

import copy

import pytest
import torch

from autotest._models.comparison import Comparison, first_wrong
from autotest._models.layers import GRADIENT, OUTPUT, PARAMETER
from autotest._models.losses import Axis, Loss
from autotest._models.observations import Observation
from autotest._models.plain import Plain, Training
from autotest._models.readings import Layouts


class Bench:
    """One linear layer, whose rows two ranks have split between them."""

    def __init__(self):
        torch.manual_seed(0)
        self.model, self.x = torch.nn.Sequential(torch.nn.Linear(4, 6, bias=False)), torch.randn(3, 4)
        training, axes = Training(Loss(lambda y: y.square().sum()), None, None), [Axis("tp", 2, 0)]
        self.plain = Plain(copy.deepcopy(self.model), (self.x,), training, lambda: None)
        self.comparison = Comparison(self.plain, axes, Layouts({}, axes, ()))
        self.plain.expect_weights(PARAMETER)
        self.weights = self.judge("0.weight", PARAMETER, self.model[0].weight.chunk(2), step=0)
        self.plain.forward()
        self.y = self.model(self.x)

    def judge(self, name, phase, pieces, step=1):
        held = {rank: each.detach() for rank, each in enumerate(pieces)}
        return self.comparison.judge(Observation((name, ""), phase, step, held))


def test_the_layout_of_a_local_weight_is_worked_out():
    row = Bench().weights
    assert (row.status, row.layout) == ("right", "tp: S(0)")


@pytest.mark.parametrize(
    ("pieces", "status", "layout", "words"),
    [
        (lambda y: y.chunk(2, 1), "right", "tp: S(1)", ""),
        (lambda y: y.split([5, 1], 1), "right", "tp: S(1)", ""),
        (lambda y: [y, y], "right", "tp: B", ""),
        (lambda y: [y * 0.25, y * 0.75], "pending", "tp: P(sum)", "an all-reduce is missing"),
        (lambda y: (y * 2).chunk(2, 1), "wrong", "tp: S(1)", "2.00 times the reference, the size of axis tp"),
        (lambda y: [y, y.T], "not compared", "", "do not make (3, 6)"),
        (lambda y: [y], "not compared", "", "does not have it on every rank"),
    ],
)
def test_an_output(pieces, status, layout, words):
    bench = Bench()
    row = bench.judge("0", OUTPUT, pieces(bench.y))
    assert (row.status, row.layout) == (status, layout) and words in row.note


def test_only_the_wrong_replica_is_blamed():
    bench = Bench()
    row = bench.judge("0", OUTPUT, [bench.y, bench.y + 0.01])
    assert (row.status, row.kind, row.ranks) == ("wrong", "replica", [1])


def test_a_sum_that_never_came_is_blamed_rather_than_what_followed():
    bench = Bench()
    rows = [bench.judge(name, OUTPUT, [bench.y * 0.25, bench.y * 0.75]) for name in ("0", "")]
    assert first_wrong(rows).name == "0"


@pytest.mark.parametrize(("order", "status"), [(1, "right"), (-1, "wrong")])
def test_a_gradient_must_lie_as_its_parameter_does(order, status):
    bench = Bench()
    bench.plain.backward()
    bench.y.square().sum().backward()
    row = bench.judge("0.weight", GRADIENT, bench.model[0].weight.grad.chunk(2)[::order])
    assert (row.status, row.kind) == (status, "gradient")


def test_an_observation_can_be_saved_and_compared_later(tmp_path):
    bench = Bench()
    seen = Observation(("0", ""), OUTPUT, 1, dict(enumerate(bench.y.detach().chunk(2, 1))))
    torch.save(vars(seen), tmp_path / "seen")
    assert Bench().comparison.judge(Observation(**torch.load(tmp_path / "seen"))).status == "right"
