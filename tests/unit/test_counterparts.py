"""Each spelling of a call finds its NumPy counterpart, and what NumPy reads differently stays with torch."""

import functools
import math
import operator

import pytest
import torch
import torch.nn.functional as F

from autotest._catalog.conventions import Unfit
from autotest._catalog.counterparts import call_with_numpy, counterpart_of
from autotest._catalog.names import op_name
from autotest._core.objects.tree import map_leaves
from autotest._program.steps import Method, Op

X = torch.tensor([[0.5, -1.0, 2.0], [1.5, 0.0, -0.25]])
N = torch.tensor([[7, -7, 2], [3, 0, -4]])
Z = torch.complex(X, X.flip(0))


def call(function, *args, **kwargs):
    return (Method(function) if isinstance(function, str) else function), args, kwargs


def answer(function, args, kwargs, instead=None):
    """`instead` stands for torch's kernel."""
    args, kwargs = map_leaves(lambda each: each.clone() if torch.is_tensor(each) else each, (args, kwargs))
    counterpart = counterpart_of(Op(op_name(function), function, function))
    return call_with_numpy(counterpart, instead or function, args, kwargs)


def spoilt(function):
    def spoil(leaf):
        return leaf.clone().fill_(1).add(41).to(leaf.dtype)

    return lambda *args, **kwargs: map_leaves(spoil, function(*args, **kwargs))


@pytest.mark.parametrize(
    ("function", "args", "kwargs"),
    [
        call(operator.sub, 2, X),
        call(operator.imul, X, N),
        call(operator.truediv, N, 2),
        call(operator.floordiv, N, -2),
        call(operator.mod, N, -3),
        call(operator.pow, 2, X),
        call(operator.lt, N + 2**24, 2.0**24 + 3),  # in float32, which NumPy would widen
        call(operator.matmul, Z, Z.mH),
        call(torch.div, N, 2, rounding_mode="trunc"),
        call(torch.add, input=X, other=N, alpha=3),
        call(torch.exp, Z.conj()),
        call(torch.sin, N.to(torch.int8)),  # in float32, not in NumPy's float16
        call(torch.special.expit, X),
        call(torch.std, X, False),
        call(torch.sum, X, axis=[], keepdims=True),
        call(torch.any, X, dim=()),
        call(torch.where, X > 0, X, N),
        call(torch.polygamma, 2, X.abs() + 1),
        call(torch.fft.ifft2, Z, norm="ortho"),
        call(torch.meshgrid, X[0], X[1, :2], indexing="ij"),
        call(F.relu, X, inplace=True),
        call(F.mse_loss, X, X.flip(1), reduction="sum"),
        call("where", X, X > 0, N),
        call("polygamma_", X.abs() + 1, 2),
        call("var", X, 1, False, True),
        call("sum", N, 1, True, dtype=torch.float32),
        call("permute", X, 1, 0),
        call("repeat", X, 2, 1),
        call("roll", X, shifts=1, dims=1),
        call("clip_", X, max=1),
        call("max", X),
        call("relu", X),
    ],
)
def test_numpy_mends_a_wrong_kernel(function, args, kwargs):
    right = function(
        *map_leaves(lambda each: each.clone() if torch.is_tensor(each) else each, args), **kwargs
    )
    result, answered, note = answer(function, args, kwargs, spoilt(function))
    assert (answered, note) == (True, "")
    torch.testing.assert_close(result, right)


@pytest.mark.parametrize(
    ("why", "made"),
    [
        ("no counterpart", call(torch.softmax, X, 0)),
        ("does not take these arguments", call(torch.max, X, 1)),
        ("does not take these arguments", call(F.elu, X, -1.0)),
        ("half precision", call(torch.exp, X.bfloat16())),
        ("negative powers", call(torch.pow, N, N)),
        ("not sorted", call(torch.searchsorted, X, X)),
        ("calls torch", call(F.conv_transpose1d, X[None], X[:, None], None)),
    ],
)
def test_torch_stands_in_and_says_why(why, made):
    with pytest.raises(Unfit, match=why):
        answer(*made)


def test_a_convention_excuses_only_its_own_elements():
    result, _, note = answer(*call(torch.sign, torch.tensor([math.nan, -2.0])), spoilt(torch.sign))
    assert (result.tolist(), note) == ([42, -1], "only for elements at NaN")
    result, _, note = answer(*call(torch.sqrt, torch.tensor([-4 + 0j, 2j])), spoilt(torch.sqrt))
    assert (result.tolist(), note) == ([42, 1 + 1j], "only for elements on a branch cut")


def test_a_wrong_view_leaves_its_base_alone():
    base, counterpart = X.clone(), counterpart_of(Op("torch.transpose", torch.transpose, torch.transpose))
    result = call_with_numpy(counterpart, lambda x, *_: x.view(3, 2), (base, 0, 1), {})[0]
    assert torch.equal(result, X.T) and torch.equal(base, X)


def test_bound_arguments_count():
    assert answer(*call(functools.partial(torch.sum, dim=0), X))[0].tolist() == X.sum(0).tolist()
