"""The table of calls, with NumPy standing in for a framework."""

import operator
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from autotest._program.steps import Method, Var
from autotest._report.scripts.source import Source
from autotest.targets.arrays import from_array, to_array
from autotest.targets.mapping import CallMap, entries, merged

TABLE = merged(
    entries("add:+", "input, other, *, alpha=1", "input {op} other", "alike(input, other)"),
    entries("sum", "input, dim=None, *, dtype=None", "numpy.sum(input, axis=dim, dtype=dtype)"),
    entries("clamp", "input, min", "numpy.maximum(input, min)", "smooth(input, min)"),
    entries(
        "chunk", "input, chunks, dim=0", "numpy.split(input, chunks, dim)", "input.shape[dim] % chunks == 0"
    ),
    entries("where", "condition, input, other", "numpy.where(condition, input, other)"),
    entries("where", "input, condition, other", "numpy.where(condition, input, other)", home="torch.Tensor"),
    entries("relu", None, "numpy.maximum(input, 0)", home="torch.nn.functional"),
)
CALLS = CallMap(np, SimpleNamespace(numpy=np), TABLE, [torch.float32, torch.float64])
X = torch.tensor([[1.0, -2.0], [3.0, 4.0]])


@pytest.mark.parametrize(
    ("function", "args", "kwargs"),
    [
        (operator.add, (2, X), {}),
        (Method("add"), (X, X), {"alpha": 1}),
        (torch.sum, (X,), {"dim": 1, "dtype": torch.float64}),
        (torch.where, (X > 1, X, -X), {}),
        (Method("where"), (X, X > 1, -X), {}),
        (torch.nn.functional.relu, (X,), {"inplace": False}),
        (torch.clip, (X, 1.0), {}),
    ],
)
def test_each_spelling_finds_its_form(function, args, kwargs):
    arrays = [each.numpy() if isinstance(each, torch.Tensor) else each for each in args]
    actual = CALLS.translate(function, args, kwargs)(*arrays, **kwargs)
    torch.testing.assert_close(torch.from_numpy(actual), function(*args, **kwargs))


@pytest.mark.parametrize(
    ("function", "args", "kwargs", "why"),
    [
        (torch.sin, (X,), {}, "torch.sin has no counterpart"),
        (torch.add, (X, X), {"alpha": 2}, "the argument alpha"),
        (torch.add, (X, X), {"out": X}, "no such arguments"),
        (torch.add, (X, X.long()), {}, "only if alike"),
        (torch.add, (X.long(), 0.5), {}, "only if alike"),
        (torch.sum, (X,), {"dtype": torch.bfloat16}, "no counterpart of dtype"),
        (torch.nn.functional.relu, (X,), {"inplace": True}, "the argument inplace"),
        (torch.clamp, (X.clone().requires_grad_(), 1.0), {}, "only if smooth"),
        (torch.chunk, (X, 2, 7), {}, "cannot tell"),
    ],
)
def test_nothing_is_dropped_or_guessed(function, args, kwargs, why):
    with pytest.raises(NotImplementedError, match=why):
        CALLS.translate(function, args, kwargs)


def test_a_script_gets_the_frameworks_own_call():
    write, kwargs = Source(None).value, {"dim": torch.Size([0]), "dtype": torch.float64}
    text = CALLS.translate(torch.sum, (X,), kwargs).source((Var(3),), kwargs, write)
    assert text == "numpy.sum(x3, axis=(0,), dtype=numpy.float64)"


@pytest.mark.parametrize("tensor", [X.bfloat16().T, X.cfloat().conj(), torch.tensor(True), X[:0]])
def test_arrays_carry_every_tensor(tensor):
    torch.testing.assert_close(from_array(to_array(tensor), tensor.dtype), tensor, rtol=0, atol=0)
