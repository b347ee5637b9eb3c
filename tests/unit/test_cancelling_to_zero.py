"""A result whose terms cancel is often exactly zero in the reference, and only now and then rounds off it."""

import pytest
import torch

from autotest._oracle.rounding.allowance import StepReference, rule_out_rounding
from autotest._oracle.tensors.assembly import Whole
from autotest._oracle.tensors.closeness import Strictness
from autotest._oracle.tensors.difference import Difference
from autotest.placement import Layout, Placement


def slope_of_a_sign(tensors):
    x = tensors["x"].clone().requires_grad_()
    torch.nn.functional.normalize(x, p=0.5, dim=0).backward(tensors["gradient"])
    return {"slope": x.grad}


def zeros(tensors):
    return {"slope": tensors["x"] * 0}


@pytest.mark.parametrize(
    ("run", "offset", "is_wrong"),
    [(slope_of_a_sign, 4.8e-7, False), (slope_of_a_sign, 1e-4, True), (zeros, 4.8e-7, True)],
)
def test_a_zero_may_be_off_only_by_what_the_reference_is_off_nearby(run, offset, is_wrong):
    layout = Layout.broadcast(Placement("cpu", [0]))
    operands = {"x": torch.full((1, 24), 0.5), "gradient": torch.full((1, 24), 1.333086)}
    expected = run(operands)["slope"]
    diff = Difference(Whole(expected + offset, layout), expected, torch.float32, Strictness())
    assert diff.wrong.all()
    inputs = {name: Whole(tensor, layout) for name, tensor in operands.items()}
    rule_out_rounding(StepReference(run), inputs, {"slope": diff})
    assert diff.wrong.tolist() == [[is_wrong] * 24]
