import pytest

from autotest import autotest, choice_tensor, oneof, random, random_tensor, torch

F = torch.nn.functional


def reduction():
    return oneof("mean", "mean", "sum", "none")


@pytest.mark.parametrize("loss", ["mse_loss", "l1_loss"])
@autotest(n=13)
def test_regression_loss(loss):
    n = random(1, 9)
    return getattr(F, loss)(random_tensor(1, n), random_tensor(1, n), reduction=reduction())


@autotest(n=20)
def test_cross_entropy():
    n, classes = random(1, 9), random(2, 6)
    labels = choice_tensor([-100, *range(classes)], n)
    return F.cross_entropy(random_tensor(2, n, classes), labels, reduction=reduction())
