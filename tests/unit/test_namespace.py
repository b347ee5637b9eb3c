import operator

import pytest
import torch as plain

import autotest
from autotest import dual, torch
from autotest._catalog.names import op_name
from autotest._program.steps import Method


def test_every_public_name_loads():
    assert all(getattr(autotest, name) is not None for name in autotest.__all__)


def test_outside_a_case_torch_is_plain():
    class Wider(torch.nn.Linear):
        pass

    assert type(torch.ones(2)) is plain.Tensor and type(torch.nn.Linear(1, 1)) is plain.nn.Linear
    assert Wider.__mro__[1] is plain.nn.Linear and isinstance(Wider(1, 1), torch.nn.Linear)
    assert torch.float32 is plain.float32 and torch.__version__ == plain.__version__
    assert dual(plain.neg)(plain.ones(1)) == -1
    assert dual(plain.nn.Linear(2, 3))(plain.ones(2)).shape == (3,)


def test_broadcast_like():
    like = plain.zeros(2, 3, 4)
    assert torch.broadcast_like(plain.ones(3, 1), like).shape == like.shape
    assert torch.broadcast_like(plain.arange(3), like, (0, -1))[1, :, 2].tolist() == [0, 1, 2]
    with pytest.raises(IndexError, match="broadcast_axes"):
        torch.broadcast_like(plain.arange(3), like, (0, 3))


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("torch.add", [operator.add, Method("add"), plain.add, plain.Tensor.add]),
        ("torch.add_", [operator.iadd, Method("add_")]),
        ("torch.mul", [plain.multiply, Method("multiply")]),
        ("torch.matmul", [operator.matmul, plain.matmul]),
        ("torch.Tensor.view", [Method("view")]),
        ("torch.nn.functional.conv1d", [plain.conv1d, plain.nn.functional.conv1d]),
        ("torch.linalg.vector_norm", [plain.linalg.vector_norm]),
    ],
)
def test_an_op_has_one_name(name, spellings):
    assert {op_name(each) for each in spellings} == {name}
