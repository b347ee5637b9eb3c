"""Calls that read or set `.grad`, as optimizers and gradient clipping do."""

import pytest
import torch as plain
from call_tools import each, once, rounded, rows

from autotest import dual

HOLDERS = {
    "drawn": rows,
    "frozen": lambda: rows(requires_grad=False),
    "computed": lambda: rows() * 2,
    "parameter": lambda: rows().detach().requires_grad_(),
}


def assign(p, g):
    p.grad = g * 2


def assign_rounded(p, g):
    assign(p, rounded(g))


def assign_wrong(p, g):
    assign(p, g * 1.01)


def nothing_wrong(p, g):
    pass


@pytest.mark.parametrize("holder", HOLDERS)
@each(assign_rounded, assign_wrong, nothing_wrong)
@once
def test_setting_a_gradient(target, holder):
    p, g = HOLDERS[holder](), rows(requires_grad=False)
    dual(assign, target)(p, g)
    assert p.grad.tolist() == (g * 2).tolist()


def share(p, g):
    p.grad = g


@each(share, assign_wrong)
@once
def test_gradient_that_is_an_argument(target):
    p, g = rows(), rows(requires_grad=False)
    dual(share, target)(p, g)
    return p * g


def clear(p):
    p.grad = None


def zero(p):
    p.grad.zero_()


def kept_wrong(p):
    pass


def doubled_wrong(p):
    p.grad = p.grad * 2


@each(clear, zero, kept_wrong, doubled_wrong)
@once
def test_clearing_a_gradient(target):
    p = rows()
    p.sin().backward(rows(requires_grad=False))
    dual(clear, target)(p)
    assert p.grad is None
    p.cos().backward(rows(requires_grad=False))


def halve(p):
    p.grad.mul_(0.5)


def halve_anew(p):
    p.grad = p.grad / 2


def cleared_wrong(p):
    p.grad = None


@pytest.mark.parametrize("reference", [halve, halve_anew])
@each(halve, halve_anew, kept_wrong, doubled_wrong, cleared_wrong)
@once
def test_scaling_a_gradient(target, reference):
    p = rows()
    p.sin().backward(rows(requires_grad=False))
    dual(reference, target)(p)
    p.cos().backward(rows(requires_grad=False))


def halved_in_place_wrong(p):
    halve(p)


@each(halve_anew, halved_in_place_wrong)
@once
def test_old_gradient_that_the_body_holds(target):
    p = rows()
    p.sin().backward(rows(requires_grad=False))
    old = p.grad
    dual(halve_anew, target)(p)
    assert old.tolist() == (p.grad * 2).tolist()


def leave(p):
    pass


@each(leave, doubled_wrong, cleared_wrong)
@once
def test_gradient_that_only_the_target_touches(target):
    p = rows()
    p.sin().backward(rows(requires_grad=False))
    dual(leave, target)(p)


class Descent:
    rate = 0.5

    def __init__(self, parameters):
        self.parameters = parameters

    def step(self):
        with plain.no_grad():
            for p in self.parameters:
                p -= p.grad * self.rate
                p.grad = None


class Descent_wrong(Descent):
    def step(self):
        gradients = [p.grad for p in self.parameters]
        super().step()
        self.parameters[0].grad = gradients[0]


@each(Descent, Descent_wrong)
@once
def test_optimizer_that_clears(target):
    p = rows()
    optimizer = dual(Descent, target)([p])
    for _ in range(2):
        p.sin().backward(rows(requires_grad=False))
        optimizer.step()
        assert p.grad is None


def descend(p):
    with plain.no_grad():
        p -= p.grad * 0.5


def descend_rounded(p):
    with plain.no_grad():
        p -= rounded(p.grad) * 0.5


def descend_wrong(p):
    with plain.no_grad():
        p -= p.grad * 0.51


@pytest.mark.parametrize("holder", ["drawn", "frozen", "parameter"])
@each(descend_rounded, descend_wrong)
@once
def test_reading_a_gradient_that_cancels(target, holder):
    p = HOLDERS[holder]()
    p.grad = p.detach() * 2.0001
    dual(descend, target)(p)


@each(descend_rounded, descend_wrong)
@once
def test_reading_the_gradient_of_a_backward_pass(target):
    p = rows()
    (p * p).backward(rows(requires_grad=False) * 0 + 1.0001)
    dual(descend, target)(p)
