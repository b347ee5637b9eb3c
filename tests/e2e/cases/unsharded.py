"""For the target `torch`: tests with layouts, and faults that stand for a device's wrong kernels."""

import torch as plain
import torch.distributed as dist

from autotest import all_placement, all_sbp, autotest, dual, globaltest, random, random_tensor, sbp, torch


@autotest(n=14)
def test_drawn_layouts():
    x = random_tensor(2, random(1, 6), 3)
    x.mul_(2)
    return torch.nn.Linear(3, 2)(x + torch.ones(3)).to_global().max(1)


@autotest(n=2)
def test_random_op():
    return torch.nn.functional.dropout(random_tensor(2, 3, 4), 0.5), torch.empty_like(random_tensor(1))


@globaltest
def test_explicit_layouts():
    for placement in all_placement():
        for layout in all_sbp(placement, max_dim=1):
            x = random_tensor(2, 3, 2).to_global(placement, layout)
            y = x.exp().to_global(all_placement()[0], sbp.split(1))
            assert type(y.target) is plain.Tensor and y.target.shape == (3, 2) and y.sbp == (sbp.broadcast,)
            y.sum().backward()


def wrong_abs(x):
    return x.abs() * 1.01


def steep_exp(x):
    return x.exp() + (x - x.detach())


def by_rank(x):
    return x + dist.get_rank()


def same(x):
    return x + 0


@autotest(n=3)
def test_wrong_value():
    return dual(plain.abs, wrong_abs)(random_tensor(2).to_global(sbp=sbp.partial_sum).neg().to_global())


@autotest(n=3)
def test_wrong_gradient():
    return dual(plain.exp, steep_exp)(random_tensor(2).mul_(2))


@autotest(n=3)
def test_ranks_differ():
    return dual(same, by_rank)(random_tensor(2))
