"""The recorder and the case loop, with plain torch as the target and faults planted through `dual`."""

from dataclasses import FrozenInstanceError

import pytest
from one_process import run_here

from autotest import dual, random_tensor, sbp, torch
from autotest._engine.case import settle
from autotest._program.edges import Edge
from autotest._program.steps import step_name
from autotest._proxy.case import required_case
from autotest._proxy.target.recorder import Recorder
from autotest._proxy.tensors.running import InternalError


def trace_of(body):
    traces = []

    def noting():
        traces.append(required_case("the test").recorder.trace)
        return body()

    assert not run_here(noting).findings
    [trace] = traces
    return trace


def test_each_call_is_a_step_with_both_sides_results():
    trace = trace_of(lambda: random_tensor(1, 3).sin().sum())
    names = ["to_global", "torch.sin", "torch.sum", "to_global", "torch.autograd.backward"]
    assert list(map(step_name, trace.program)) == names
    for index in (1, 2, 4):
        assert trace.expected[index] and trace.expected[index].keys() == trace.seen.actual[index].keys()
    assert [(key.step, key.maker) for key in trace.expected[4] if isinstance(key, Edge)] == [(2, 1), (1, 0)]


def test_a_write_through_a_view_is_recorded_for_its_base():
    def body():
        x = random_tensor(1, 3, requires_grad=False)
        x[1:].zero_()
        return x

    place, _, write = trace_of(body).program
    assert place.var in write.changed and place.var in write.memory


def test_steps_cannot_be_changed():
    for step in trace_of(lambda: random_tensor(1).sin()).program:
        with pytest.raises(FrozenInstanceError):
            step.placement = None


def product(x, y, error=0):
    return (x @ y) * (1 + error)


@pytest.mark.parametrize(
    ("dtype", "error"), [("float64", 1e-10), ("float32", 1e-4), ("float16", 0.01), ("bfloat16", 0.08)]
)
def test_small_errors_are_caught_in_each_dtype(dtype, error):
    def body():
        x, y = (random_tensor(2, 6, 6, dtype=getattr(torch, dtype)) for _ in range(2))
        return dual(product, lambda x, y: product(x, y, error))(x, y)

    [finding] = run_here(body, n=5, auto_backward=False).findings
    assert (finding.kind, finding.script) == ("value", None)
    assert "<lambda> cannot be imported by name" in finding.no_script


@pytest.mark.parametrize(
    ("reference", "target", "kinds"),
    [
        (lambda x: (x * 0.1).sum().floor(), lambda x: ((x * 0.1).sum() * (1 - 2**-23)).floor(), []),
        (lambda x: x.sum().ceil(), lambda x: x.sum().floor() + 1, ["value"]),
    ],
)
def test_a_discontinuity_within_one_step_is_excused_only_after_rounding(reference, target, kinds):
    tally = run_here(
        lambda: dual(reference, target)(torch.tensor([5.0, 3.0, 2.0]).to_global(sbp=sbp.broadcast))
    )
    assert (tally.cases["checked"], [each.kind for each in tally.findings]) == (1, kinds)


@pytest.mark.parametrize(("owner", "name"), [(Recorder, "note_edges"), (settle, "judge")])
def test_our_own_bug_is_no_finding(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, None)
    with pytest.raises(InternalError, match=r"(?s)autotest itself failed.*TypeError"):
        run_here(lambda: dual(torch.sin, torch.cos)(random_tensor(1)))


@pytest.mark.parametrize("target", [lambda x: x.shape(x), lambda x: x.lacking, lambda x: x[9]])
def test_the_same_mistake_in_the_target_is_one(target):
    [finding] = run_here(lambda: dual(torch.sin, target)(random_tensor(1, 2))).findings
    assert (finding.kind, finding.op) == ("error", "torch.sin")
