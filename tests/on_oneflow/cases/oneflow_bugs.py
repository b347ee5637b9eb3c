"""Tests as a user writes them, naming no layout, that meet real bugs of OneFlow 0.9.0."""

from autotest import autotest, random, random_tensor


@autotest(n=8, target="oneflow", auto_backward=False)
def test_move():
    return random_tensor(2, random(1, 3), 4).to_global().to_global()


@autotest(n=20, target="oneflow")
def test_cast_of_a_sum():
    return random_tensor(1, random(2, 6)).sum().long()


@autotest(n=5, target="dtensor")
def test_dtensor_in_the_same_run():
    return random_tensor(2).exp()
