"""Tests as a user writes them, naming no layout, that meet real bugs of Paddle 3.3.1."""

from autotest import autotest, random, random_tensor, torch


@autotest(n=4, target="paddle", auto_backward=False)
def test_reshard():
    return random_tensor(2).to_global().to_global()


@autotest(n=6, target="paddle")
def test_eigh():
    w, _ = torch.linalg.eigh(random_tensor(3, 2, 2, 2, structure="hermitian"))
    return (w * w).sum()


@autotest(n=3, target="paddle", auto_backward=False)
def test_mean():
    return random_tensor(1, random(2, 6)).mean()


@autotest(n=5, target="dtensor")
def test_dtensor_in_the_same_run():
    return random_tensor(2).exp()
