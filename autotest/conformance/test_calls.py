"""Calls, gradients, seeds and refusals."""

import ast
import builtins
import operator
import re
from typing import Any

import pytest
import torch

from autotest import sbp
from autotest._api.decorators import globaltest
from autotest._api.tensors import random_tensor
from autotest._catalog.names import torch_op_names
from autotest._core.world import world
from autotest.conformance._bench import Bench, numbered
from autotest.targets import _conditions as conditions
from autotest.targets.mapping import parameters


@pytest.mark.parametrize("kind", [sbp.broadcast, sbp.split(0)], ids=str)
@globaltest
def test_a_program_runs_forward_and_backward(kind: sbp.Sbp) -> None:
    """Looking at the target's side makes a step that was declined an error, rather than unsupported."""
    everyone, size = Bench().everyone, 2 * world.size
    x, y, weights = (
        random_tensor(2, size, size, requires_grad=flag).to_global(everyone, kind)
        for flag in (True, True, False)
    )
    hidden = x * y
    hidden += x
    result = hidden * hidden + y
    result.backward(weights)
    made: list[Any] = [result, x.grad, y.grad]
    assert all(each.target is not None for each in made)


@globaltest
def test_gradients_reach_a_leaf_through_a_copy() -> None:
    bench, whole = Bench(), numbered(3)
    target, seen = bench.target, list[object]()
    leaf, seed = bench.place(whole, bench.broadcast, True), bench.place(2 * whole, bench.broadcast)
    copy = target.copy(leaf)
    assert [target.requires_grad(tensor) for tensor in (leaf, copy, seed)] == [True, True, False]
    assert target.gradient(leaf) is None
    if target.calls is not None:
        target.on_gradient(copy, seen.append)
    bench.call(torch.autograd.backward, ([whole], [copy]), grad_tensors=([whole], [seed]))
    assert len(seen) == (target.calls is not None), "`on_gradient` must report once"
    for gradient in (target.gradient(leaf), *seen):
        bench.check(target.adopt(gradient, bench.everyone), bench.piece(2 * whole, bench.broadcast))


@globaltest
def test_calls_follow_torchs_grad_mode() -> None:
    bench, whole = Bench(), numbered(3)
    leaf = whole, bench.place(whole, bench.broadcast, True)
    for mode in (False, True):
        with torch.set_grad_enabled(mode):
            assert bench.target.requires_grad(bench.call(operator.mul, leaf, leaf)) == mode


@globaltest
def test_the_seed_decides_a_draw() -> None:
    bench, whole = Bench(), numbered(64)

    def draw(seed: int) -> torch.Tensor:
        torch.manual_seed(seed)
        bench.target.seed(seed)
        return bench.target.read(
            bench.call(torch.rand_like, (whole, bench.place(whole, bench.broadcast)))
        ).local

    assert torch.equal(draw(1), draw(1)), "the same seed gave two results"
    assert not torch.equal(draw(1), draw(2)), "two seeds gave the same result"


@globaltest
def test_an_accident_is_no_refusal() -> None:
    target = Bench().target
    assert target.refuses(NotImplementedError("no such op")), "the core declines by `NotImplementedError`"
    for kind in (AssertionError, IndexError, KeyError, RuntimeError, TypeError, ValueError):
        assert not target.refuses(kind("something broke")), f"any {kind.__name__} counts as a refusal"


@globaltest
def test_the_table_of_calls_is_well_formed() -> None:
    calls = Bench().target.calls
    if calls is None:
        return
    for name, forms in calls.table.items():
        known = name in torch_op_names() or hasattr(
            torch.Tensor, name.removeprefix("torch.Tensor.").split(".")[0]
        )
        assert known, f"{name} is not a canonical op name"
        for form in forms:
            for text, module in ((form.call, calls.namespace), (form.when, conditions)):
                nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)]
                bound = {node.id for node in nodes if isinstance(node.ctx, ast.Store)}
                bound |= {*parameters(name, form).parameters, *vars(module), *vars(builtins)}
                unknown = {node.id for node in nodes} - bound
                assert not unknown, f"{name}: {text} uses the unknown names {sorted(unknown)}"
            for path in re.findall(rf"\b{calls.framework.__name__}\.([\w.]+)", form.call):
                operator.attrgetter(path)(calls.framework)
