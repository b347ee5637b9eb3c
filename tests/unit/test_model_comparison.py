"""The comparison of `check_model`, on recordings that no parallel run has made."""

import copy

import pytest
import torch

from autotest._compare.comparison import compare
from autotest._compare.symptoms import MissingReduction, Scaled
from autotest._compare.thresholds import Expected
from autotest._models.losses import Loss
from autotest._models.parallel.probing import Probing
from autotest._models.reference.host import Host
from autotest._models.reference.model import ReferenceModel
from autotest._models.template import Template
from autotest._models.training import Training
from autotest._recording.format import Noise, Observation, Phase, Recording, Status, Step
from autotest._recording.mesh import Axis, Mesh


def reference_of(model, **training):
    template = Template(model)
    training = Training(Loss(lambda y: y.square().sum()), **training)
    return ReferenceModel(Host(model, template), template, training, lambda: None)


class Bench:
    """One linear layer, whose rows two ranks have split between them."""

    def __init__(self):
        torch.manual_seed(0)
        self.model, self.x = torch.nn.Sequential(torch.nn.Linear(4, 6, bias=False)), torch.randn(3, 4)
        self.y = self.model(self.x)
        self.reference, self.run = reference_of(self.model), Recording("Sequential", Mesh([Axis("tp", 2)]))
        self._results = compare(self.reference.recording, self.run, self.reference)
        self.reference.start()
        self.start = self.stage(
            {Phase.PARAMETER: {"0.weight": self.model[0].weight.chunk(2)}, Phase.BUFFER: {}}
        )

    def stage(self, phases):
        for phase, tensors in phases.items():
            self.run.steps[-1].tensors[phase] = {
                (name, ""): Observation({rank: [piece.detach()] for rank, piece in enumerate(pieces)})
                for name, pieces in tensors.items()
            }
        return next(self._results)

    def forward(self, inner, own=None):
        self.reference.dry_run((self.x,))
        self.reference.forward(None)
        self.run.steps.append(Step())
        return self.stage({Phase.OUTPUT: {"0": inner, "": own or inner}})


def test_the_layout_of_a_local_weight_is_worked_out():
    [row] = Bench().start.rows
    assert (row.status, row.layout) == (Status.RIGHT, "tp: S(0)")


@pytest.mark.parametrize(
    ("pieces", "status", "layout", "words"),
    [
        (lambda y: y.chunk(2, 1), "right", "tp: S(1)", ""),
        (lambda y: y.split([5, 1], 1), "right", "tp: S(1)", ""),
        (lambda y: [y, y], "right", "tp: B", ""),
        (lambda y: [y * 0.25, y * 0.75], "pending", "tp: P(sum)", "an all-reduce is missing"),
        (lambda y: (y * 2).chunk(2, 1), "pending", "tp: S(1)", "Sequential makes up for that"),
        (lambda y: [y, y.T], "not compared", "", "do not make (3, 6)"),
        (lambda y: [y], "right", "on rank 0", ""),
        (lambda y: y.flip(0).chunk(2, 1), "right", "tp: S(1), rows in another order", ""),
    ],
)
def test_an_inner_output_where_the_models_own_is_right(pieces, status, layout, words):
    bench = Bench()
    result = bench.forward(pieces(bench.y), [bench.y, bench.y])
    row = result.rows[0]
    assert (row.status, row.layout, result.divergences) == (status, layout, []) and words in row.explanation


def test_a_factor_that_nothing_undoes_is_the_finding():
    bench = Bench()
    [found] = bench.forward((bench.y * 2).chunk(2, 1)).divergences
    assert (found.op, found.kind, type(found.symptom)) == ("0", "value", Scaled)
    assert "2.00 times the reference, the size of axis tp" in found.message


def test_only_the_wrong_replica_is_blamed():
    bench = Bench()
    [found] = bench.forward([bench.y, bench.y + 0.01], [bench.y, bench.y]).divergences
    assert (found.op, found.kind, found.ranks) == ("0", "replica", [1])


def test_a_sum_that_never_came_is_blamed_rather_than_what_followed():
    bench = Bench()
    [found] = bench.forward([bench.y * 0.25, bench.y * 0.75]).divergences
    assert (found.op, found.symptom) == ("0", MissingReduction("sum", ["tp"]))


@pytest.mark.parametrize(("order", "status"), [(1, "right"), (-1, "wrong")])
def test_a_gradient_must_lie_as_its_parameter_does(order, status):
    bench = Bench()
    bench.forward([bench.y, bench.y])
    bench.reference.backward()
    bench.stage({Phase.LOSS: {"loss": [loss := bench.y.square().sum(), loss]}})
    loss.backward()
    row, *_ = bench.stage({Phase.GRADIENT: {"0.weight": bench.model[0].weight.grad.chunk(2)[::order]}}).rows
    assert (row.status, row.kind) == (status, "gradient")


def test_the_plain_side_runs_in_the_users_model_and_leaves_it_as_it_was():
    model, fired, seen = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)), [], []
    model[0].bias.requires_grad_(False)
    model[0].weight.register_hook(fired.append)
    pending = model(torch.randn(3, 4)).sum()  # a graph of the user's, which must still work afterwards
    model[1].weight.grad, model.notes = torch.ones(4), []
    before, memory = copy.deepcopy(model.state_dict()), model[0].weight.data_ptr()

    def step(own, x):
        own.notes.append(1)
        own.requires_grad_()(x).square().sum().backward()
        own.eval()[0].register_forward_hook(lambda *_: fired.append(None))
        own[0].weight.note = 1

    def optimizer(parameters):
        seen.append(parameters := list(parameters))
        return torch.optim.SGD(parameters, 1.0)

    reference = reference_of(model, step=step, optimizer=optimizer)
    reference.start()
    reference.dry_run(torch.randn(3, 4))
    reference.forward(None)
    reference.backward()
    reference.update(True)
    assert all(ours is theirs for own in seen for ours, theirs in zip(own, model.parameters(), strict=True))
    assert seen and not fired and not model.notes and model.training and not model[0]._forward_hooks
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model[0].weight.data_ptr() == memory and not hasattr(model[0].weight, "note")
    assert model[0].weight.grad is None and model[1].weight.grad.tolist() == [1] * 4
    assert not model[0].bias.requires_grad
    pending.backward()
    assert len(fired) == 1 and model[0].weight.grad.dtype == torch.float32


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
    expected = Expected(torch.ones(elements), Noise(torch.float32))
    expected.noise.perturbed = expected.size * 1e-6
    assert (expected.excess(torch.full((elements,), 1 + error)) > 1) == is_wrong
