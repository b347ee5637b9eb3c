"""`requires_grad`, and the attributes that the user sets on tensors."""

import pytest
import torch as plain
from call_tools import EVERYONE, doubled, each, once, rounded, rows

from autotest import dual, random_tensor, sbp, torch


def stopped(x):
    return x.detach() * 2


def attached_wrong(x):
    return x * 2


@each(stopped, attached_wrong)
@once
def test_graph_that_should_end(target):
    x = rows()
    return dual(stopped, target)(x).sin() * x


def detached_wrong(x):
    return x.detach() * 2


@pytest.mark.parametrize("backward", [False, True])
@once
def test_lost_graph(backward):
    y = dual(doubled, detached_wrong)(rows()).sin()
    return y if backward else None


def leave(x):
    pass


def flag_wrong(x):
    x.requires_grad_()


@each(leave, flag_wrong)
@once
def test_flag_of_an_argument(target):
    dual(leave, target)(rows(requires_grad=False))


@once
def test_views_under_no_grad():
    x = rows()
    with torch.no_grad():
        y = dual(lambda x: x.view(-1), lambda x: x * 1)(x)
    return x * y.detach()


def accumulate(p, g):
    p.main_grad += g * p.scale
    p.steps = getattr(p, "steps", 0) + 1


def accumulate_rounded(p, g):
    accumulate(p, rounded(g))


def accumulate_wrong(p, g):
    accumulate(p, g * 2)


def steps_wrong(p, g):
    accumulate(p, g)
    p.steps += 1


@each(accumulate_rounded, accumulate_wrong, steps_wrong)
@once
def test_attributes_reach_both_sides(target):
    p = rows()
    p.main_grad, p.scale = rows(requires_grad=False), 3
    dual(accumulate, target)(p, rows(requires_grad=False))
    assert p.steps == 1
    del p.scale
    assert not dual(hasattr)(p, "scale")


class Fused(plain.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, factor):
        ctx.w, ctx.factor = w, factor
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        ctx.w.main_grad += gradient * ctx.factor
        return gradient, None, None


def fused(x, w):
    return Fused.apply(x, w, 1)


def fused_wrong(x, w):
    return Fused.apply(x, w, 2)


@each(fused, fused_wrong)
@once
def test_attribute_that_backward_writes(target):
    w = rows(requires_grad=False)
    w.main_grad = rows(requires_grad=False)
    dual(fused, target)(rows(), w).backward(rows(requires_grad=False))


@once
def test_setting_attributes():
    x = rows()
    for name in ("name", "placement", "sbp", "target", "reference"):
        setattr(x, name, name)
        assert getattr(x, name) == name and (x * 2).shape == x.shape
        delattr(x, name)
    assert x.sbp == (sbp.split(0),)
    z = random_tensor(shape=(4,), dtype=torch.complex64, requires_grad=False).to_global(
        EVERYONE, sbp.split(0)
    )
    z.real = z.imag = part = rows(requires_grad=False)
    assert z.real.tolist() == z.imag.tolist() == part.tolist()
    drawn = random_tensor(shape=(4,))
    drawn.grad_dtype = None
    drawn.grad = torch.ones(4)
    assert drawn.grad_dtype is None and drawn.grad.tolist() == [1] * 4
    del drawn.grad
    assert drawn.grad is None
    return dual(doubled, lambda x: rounded(x) * 2)(drawn * x), dual(doubled, compare=lambda *_: True)(x)
