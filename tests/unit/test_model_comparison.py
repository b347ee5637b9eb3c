"""The comparison of `check_model`, on observations that no parallel run has made."""

import pytest
import torch

from autotest._models.activations import Activations
from autotest._models.blame import origin_in_forward
from autotest._models.copies import Template
from autotest._models.errors import Expected
from autotest._models.layouts import Layouts
from autotest._models.losses import Loss
from autotest._models.mesh import Axis, Mesh
from autotest._models.observations import GRADIENT, OUTPUT, PARAMETER, Observation, Spot
from autotest._models.plain import Plain
from autotest._models.probing import Probing
from autotest._models.training import Training
from autotest._models.weights import Weights


class Bench:
    """One linear layer, whose rows two ranks have split between them."""

    def __init__(self):
        torch.manual_seed(0)
        self.model, x = torch.nn.Sequential(torch.nn.Linear(4, 6, bias=False)), torch.randn(3, 4)
        self.plain = Plain(Template(self.model), Training(Loss(lambda y: y.square().sum())), lambda: None)
        mesh = Mesh([Axis("tp", 2)])
        self._weights = Weights(mesh, Layouts({}, mesh), self.plain.perturb)
        self._activations = Activations(mesh, Layouts({}, mesh), (x,), self.plain.perturb)
        self.plain.expect_as_given()
        self.weights = self.judge("0.weight", PARAMETER, self.model[0].weight.chunk(2), step=0)
        self.plain.rehearse((x,))
        self.plain.forward(None)
        self.y = self.model(x)

    def judge(self, name, phase, pieces, step=1):
        held = {rank: [each.detach()] for rank, each in enumerate(pieces)}
        return self.judge_seen(Observation((name, ""), phase, step, held))

    def judge_seen(self, seen):
        expected = self.plain.expected[seen.phase][spot := Spot(*seen.key)]
        if seen.phase == OUTPUT:
            return self._activations.judge(seen, spot, 1, expected, is_strict=not spot.name)
        return self._weights.judge(seen, expected)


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
        (lambda y: [y], "right", "on rank 0", ""),
        (lambda y: y.flip(0).chunk(2, 1), "right", "tp: S(1), rows in another order", ""),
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
    assert rows[1].status == "wrong"
    assert origin_in_forward(rows, rows[1], bench.plain.last.watcher.flow).name == "0"


@pytest.mark.parametrize(("order", "status"), [(1, "right"), (-1, "wrong")])
def test_a_gradient_must_lie_as_its_parameter_does(order, status):
    bench = Bench()
    bench.plain.backward()
    bench.y.square().sum().backward()
    row = bench.judge("0.weight", GRADIENT, bench.model[0].weight.grad.chunk(2)[::order])
    assert (row.status, row.kind) == (status, "gradient")


def test_an_observation_can_be_saved_and_compared_later(tmp_path):
    bench = Bench()
    seen = Observation(
        ("0", ""), OUTPUT, 1, {at: [each] for at, each in enumerate(bench.y.detach().chunk(2, 1))}
    )
    torch.save(vars(seen), tmp_path / "seen")
    assert Bench().judge_seen(Observation(**torch.load(tmp_path / "seen"))).status == "right"


def probed(dtype, plan):
    probing = Probing(Template(torch.nn.Linear(30, 20).to(dtype)))
    for digit in range(probing.digits):
        probing.read(digit, {"flat": plan(probing.probe(digit))})
    return probing.found()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_probing_finds_each_element_of_a_transposed_and_padded_weight(dtype):
    found = probed(dtype, lambda model: torch.cat([model.bias.new_zeros(3), model.weight.T.flatten()]))
    [elements] = found["weight"]
    assert list(found) == ["weight"] and elements.target.tolist() == list(range(600))
    assert elements.source.tolist() == (torch.arange(600).view(30, 20).T.flatten() + 3).tolist()


@pytest.mark.parametrize(
    "plan",
    [
        lambda model: model.weight / 2,
        lambda model: model.weight.half(),
        lambda model: torch.full([99], 256.0),
    ],
    ids=["scaled", "cast", "constant"],
)
def test_probing_takes_no_other_number_for_a_code(plan):
    assert not probed(torch.float32, plan)


@pytest.mark.parametrize(
    ("elements", "error", "is_wrong"), [(4, 3e-6, False), (4, 1e-5, True), (4096, 3e-6, True)]
)
def test_only_a_small_tensor_gets_room_for_the_scatter_of_perturbed_runs(elements, error, is_wrong):
    expected = Expected(torch.ones(elements))
    expected.perturbed = expected.size * 1e-6
    assert (expected.excess(torch.full((elements,), 1 + error)) > 1) == is_wrong
