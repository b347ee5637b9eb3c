"""Sound programs in which the two sides round differently. None may give a finding, in any dtype.

They have few sizes, because a new shape costs DTensor far more time than new values do.
"""

import pytest

from autotest import all_placement, autotest, dual, oneof, random_tensor, sbp, torch

F = torch.nn.functional
EVERYONE = all_placement()[0]
pytestmark = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16], ids=str
)


def split(x, dim=0):
    return x.to_global(EVERYONE, sbp.split(dim))


@autotest
def test_long_sum(dtype):
    return random_tensor(2, oneof(1001, 4000), 3, low=-1, high=2, dtype=dtype).sum(0)


@autotest
def test_cancellation(dtype):
    n = oneof(5, 200)
    x = split(random_tensor(1, n, low=100, high=101, dtype=dtype))
    return x.sum() - split(random_tensor(1, n, low=100, high=101, dtype=dtype)).sum()


@autotest
def test_shards_that_cancel(dtype):
    n = oneof(8, 200)
    signs = torch.where(torch.arange(n.value()) < n.value() // 2, 1, -1).to(dtype)
    return (split(random_tensor(1, n, low=30, high=31, dtype=dtype)) * signs).sum().tanh()


@autotest
def test_products(dtype):
    m, k, n = 4, oneof(7, 200), 3
    return random_tensor(2, m, k, dtype=dtype) @ random_tensor(2, k, n, dtype=dtype)


@autotest
def test_ceil_after_a_sum(dtype):
    return (split(random_tensor(2, oneof(5, 96), 8, low=0, high=50, dtype=dtype)) * 0.1).sum(0).ceil()


@autotest
def test_argmax_after_a_product(dtype):
    k = oneof(5, 40)
    x, w = random_tensor(2, 8, k, dtype=dtype), random_tensor(2, k, 8, dtype=dtype)
    return (split(x, 1) * 0.1 @ split(w)).argmax(1)


def mean_then_floor(x):
    return (x * 0.1).sum(0).floor()


@autotest
def test_a_jump_inside_one_step(dtype):
    return dual(mean_then_floor)(split(random_tensor(2, oneof(5, 40), 8, low=0, high=50, dtype=dtype)))


@autotest
def test_two_layers(dtype):
    m, k, n = 5, 24, 12
    hidden = (random_tensor(2, m, k, dtype=dtype) @ random_tensor(2, k, n, dtype=dtype)).relu()
    return (hidden @ random_tensor(2, n, 4, dtype=dtype) / 16).log_softmax(1)


@autotest
def test_normalisation(dtype):
    n = oneof(3, 32)
    x = random_tensor(2, 4, n, dtype=dtype) * 0.3
    return F.gelu(F.layer_norm(x, [n], random_tensor(1, n, dtype=dtype)))


@autotest
def test_pointwise_chain(dtype):
    m, n = 4, 5
    x, y = random_tensor(2, m, n, dtype=dtype), random_tensor(1, n, low=0.5, high=3, dtype=dtype)
    return (x * 0.7 / y - y).sigmoid() * x
