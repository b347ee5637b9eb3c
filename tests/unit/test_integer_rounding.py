"""A float result of integer inputs rounds like any other."""

import pytest
import torch

from autotest._oracle.rounding.allowance import StepReference, rule_out_rounding
from autotest._oracle.tensors.assembly import Whole
from autotest._oracle.tensors.closeness import Strictness
from autotest._oracle.tensors.difference import Difference
from autotest.placement import Layout, Placement


@pytest.mark.parametrize(("offset", "wrong"), [(3e-7, False), (1e-3, True)])
def test_cancellation_is_weighed(offset, wrong):
    layout = Layout.broadcast(Placement("cpu", [0]))
    x = torch.tensor([1000, 1001])

    def run(tensors):
        return {"y": (tensors["x"] / 1000).diff()}

    expected = run({"x": x})["y"]
    diff = Difference(Whole(expected + offset, layout), expected, torch.float32, Strictness())
    assert diff.wrong.all()
    rule_out_rounding(StepReference(run), {"x": Whole(x, layout)}, {"y": diff})
    assert bool(diff.wrong.any()) is wrong
