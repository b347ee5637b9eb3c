"""Calls whose fate is known in advance, for the counts and the pictures of the report."""

import pytest
import torch as plain
from torch.distributed import get_rank
from torch.distributed.tensor import DTensor

from autotest import all_placement, autotest, dual, random_tensor, sbp, torch


def tensor(*shape, layout=sbp.broadcast, grad=False):
    return random_tensor(shape=shape, requires_grad=grad).to_global(all_placement()[0], layout)


def same(x):
    return x.clone()


def with_local(x, local):
    return DTensor.from_local(local, x.device_mesh, x.placements, shape=x.shape, stride=x.stride())


def spoil_last(x):
    local = x.to_local().clone()
    if get_rank() == 1:
        local[-1, -1] = float("nan")
    return with_local(x, local)


def drop_a_row(x):
    return with_local(x, x.to_local()[get_rank() :].clone())


def refuse(x):
    raise NotImplementedError("Operator aten.same.default does not have a sharding strategy registered.")


def fail(x):
    raise RuntimeError("planted")


def backward_by(change):
    class Function(plain.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, gradient: change(gradient))

    return lambda x: Function.apply(x)


@autotest(n=2)
def test_right():
    return torch.sin(tensor(4, layout=sbp.split(0), grad=True)), torch.cos(tensor(3, layout=sbp.split(0)))


@autotest(n=1)
def test_rejected():
    return torch.sin(tensor(4)) @ tensor(5)


@autotest(n=2)
def test_downstream():
    return torch.cos(dual(same, fail)(torch.sin(tensor(4))))


@autotest(n=2)
def test_refused():
    return torch.cos(dual(same, refuse)(tensor(4)))


@autotest(n=2)
def test_wrong_gradient():
    return torch.sin(dual(same, backward_by(lambda gradient: gradient + 1))(tensor(4, grad=True)))


@autotest(n=2)
def test_refused_backward():
    return dual(same, backward_by(refuse))(tensor(4, grad=True))


@autotest(n=1)
def test_large():
    return dual(same, spoil_last)(tensor(100, 50, layout=sbp.split(0)))


@autotest(n=1)
def test_replica():
    return dual(same, spoil_last)(tensor(2, 2))


@autotest(n=1)
def test_local_shape():
    return dual(same, drop_a_row)(tensor(4, 3, layout=sbp.split(0)))


@autotest
def test_skipped():
    pytest.skip("not today")
