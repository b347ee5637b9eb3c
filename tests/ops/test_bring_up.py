"""The first ops that a new device or compiler has to get right.

pytest tests/ops/test_bring_up.py --autotest-target=torch --autotest-ranks=1 --autotest-graph=inductor
"""

import pytest

from autotest import autotest, oneof, random, random_bool, random_tensor, torch

DTYPES = [torch.float32, torch.bfloat16, torch.int32]


@pytest.fixture(params=DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
def dtype(request):
    return request.param


def pair(dtype, **of_second):
    """The second has the shape of the first, or is one row."""
    rows, columns = random(1, 9), random(1, 9)
    first = random_tensor(2, rows, columns, dtype=dtype)
    return first, random_tensor(2, oneof(rows, rows, 1), columns, dtype=dtype, **of_second)


@autotest(n=13)
def test_abs(dtype):
    return random_tensor(2, dtype=dtype).abs()


@autotest(n=13, auto_backward=False)
def test_constant(dtype):
    """`full_like` and `new_full` run on the target; `torch.full` would only be copied there."""
    x = random_tensor(2, dtype=dtype)
    return torch.full_like(x, random(-5, 6)), x.new_full((2, 3), 7)


@autotest(n=13)
def test_typecast(dtype):
    others = [each for each in DTYPES if each != dtype]
    return random_tensor(2, low=-9, high=9, dtype=dtype).to(oneof(*others))


@autotest(n=13)
def test_div(dtype):
    x, y = pair(dtype, low=1, high=5)
    return x / y


@autotest(n=13)
def test_exp(dtype):
    return random_tensor(2, dtype=dtype).exp()


@autotest(n=13)
def test_maximum(dtype):
    return torch.maximum(*pair(dtype))


@autotest(n=13)
def test_multiply(dtype):
    x, y = pair(dtype)
    return x * y


@autotest(n=13)
def test_negate(dtype):
    return -random_tensor(2, dtype=dtype)


@autotest(n=13)
def test_reduce_max(dtype):
    return random_tensor(2, dtype=dtype).amax(random(0, 2), keepdim=random_bool())


@autotest(n=13)
def test_reduce_sum(dtype):
    return random_tensor(2, dtype=dtype).sum(random(0, 2), keepdim=random_bool())


@autotest(n=13)
def test_subtract(dtype):
    x, y = pair(dtype)
    return x - y


@autotest(n=13)
def test_transpose_2d(dtype):
    return random_tensor(2, dtype=dtype).transpose(0, 1)


@autotest(n=13)
def test_transpose_3d(dtype):
    first = random(0, 2)
    return random_tensor(3, dtype=dtype).transpose(first, oneof(first + 1, 2))
