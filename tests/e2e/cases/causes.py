"""Faults whose causes are known, in the rules of `own_rules.py` and of torch 2.13."""

import own_rules
import torch as plain
from torch.distributed.tensor import DTensor

from autotest import autotest, dual, globaltest, random_tensor, sbp, torch

forward = autotest(n=26, auto_backward=False)


def matrix(layout, rows=4):
    return random_tensor(2, rows, 4, low=1, high=3).to_global(sbp=layout)


@autotest(n=2, auto_backward=False)
def test_after_a_redistribution():
    x, w = random_tensor(2, 1, 8, low=1), random_tensor(2, 8, 1, low=1)
    b = random_tensor(1, 1, low=1).to_global(sbp=sbp.broadcast)
    return dual(own_rules.affine)(x.to_global(sbp=sbp.broadcast), w.to_global(sbp=sbp.split(0)), b)


@forward
def test_square():
    return torch.ops.mylib.square(random_tensor(1, 4))


@forward
def test_cube():
    return own_rules.cube(random_tensor(1, 4))


def block(x):
    return own_rules.square(x.neg().neg()).sin()


@forward
def test_inside_a_dual_call():
    return dual(block)(random_tensor(1, 4))


@autotest(n=8)
def test_backward():
    return own_rules.cube(matrix(sbp.split(0))).cos()


@forward
def test_raising_rule():
    return own_rules.broken(random_tensor(1, 4))


@globaltest
def test_stale_cache():
    x = matrix(sbp.partial_sum)
    own_rules.scaled(x, 0.5)
    own_rules.scaled(x, 2.0)


def off_by_one(x):
    return x.sin() + isinstance(x, DTensor)


@autotest(n=2)
def test_no_op_is_wrong():
    return dual(off_by_one)(random_tensor(1, 4))


def ties_then_wrong(x):
    return plain.empty_like(x).fill_(1).topk(2).values * plain.rand_like(x).ge(0)[:2] + isinstance(x, DTensor)


@autotest(n=6, auto_backward=False)
def test_open_answers_are_no_cause():
    return dual(ties_then_wrong)(random_tensor(1, 4).to_global(sbp=sbp.split(0)))


@autotest(n=4)
def test_decomposition():
    return torch.nn.functional.mse_loss(matrix(sbp.split(0)), matrix(sbp.split(0)))


@globaltest
def test_redistribution():
    x = random_tensor(1, 4, dtype=int)
    return x.to_global(sbp=sbp.partial_sum) + x.to_global(sbp=sbp.broadcast)


@globaltest
def test_copied_view():
    x = random_tensor(1, 4, low=1, requires_grad=False).to_global(sbp=sbp.split(0))
    x[:2].zero_()
