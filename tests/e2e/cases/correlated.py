"""`pcc` with tolerances so loose that they pass anything finite."""

import pytest
import torch as plain

from autotest import autotest, dual, random_tensor, torch

loosely = autotest(n=3, atol=1e6, pcc=0.999)


def same(x):
    return x + 0


def noisy(x):
    return x * 1.01


def scrambled(x):
    return x + (x.detach() * 50).sin()


def scrambled_gradient(x):
    return x + (x - x.detach()) * (x.detach() * 50).sin()


def doubled(x):
    return x * 2


def second_wrong(x):
    return noisy(x), scrambled(x)


def twice(x):
    return same(x), same(x)


@pytest.mark.parametrize("shape", [(6, 5), (1,), (0, 3)], ids=str)
@loosely
def test_small_errors(shape):
    return dual(same, noisy)(random_tensor(shape=shape))


@loosely
def test_rounded_constant():
    return random_tensor(2, 6, 7).softmax(1).sum(1)


@loosely
def test_other_kinds_of_number():
    return (
        random_tensor(2, dtype=int) > 0,
        random_tensor(2, dtype=complex).conj(),
        random_tensor(nonfinite=True).neg(),
    )


@loosely
def test_wrong_value():
    return dual(twice, second_wrong)(random_tensor(1, 12, requires_grad=False))


@loosely
def test_wrong_gradient():
    return dual(same, scrambled_gradient)(random_tensor(1, 12)).neg()


@loosely
def test_wrong_constant():
    return dual(same, doubled)(torch.ones(4, dtype=plain.int32))


@autotest(n=1, pcc=0.5)
def test_tolerances_still_hold():
    return dual(same, noisy)(random_tensor(1, 12, low=1, requires_grad=False))
