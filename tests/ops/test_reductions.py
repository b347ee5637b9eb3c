import pytest

from autotest import autotest, nothing, oneof, random, random_bool, random_tensor, torch


@pytest.mark.parametrize("op", ["sum", "mean", "amax", "logsumexp", "var"])
@autotest(n=13)
def test_along_a_dimension(op):
    x = random_tensor(2, random(2, 9), random(1, 9))
    return getattr(torch, op)(x, dim=random(-2, 1), keepdim=random_bool())


@autotest(n=13)
def test_max_of_all():
    return random_tensor(random(1, 3), nonfinite=True).max()


@autotest(n=20, auto_backward=False)
def test_argmax():
    return random_tensor(2).argmax(dim=oneof(nothing(), 0, 1))


@autotest(n=20)
def test_vector_norm():
    return torch.linalg.vector_norm(random_tensor(2), oneof(1, 2, float("inf")))


@autotest(n=13)
def test_norm_then_sum():
    return random_tensor(2).norm(dim=0).sum()


@autotest(n=13, auto_backward=False)
def test_item():
    random_tensor(1).sum().item()


@autotest(n=13)
def test_cumsum():
    return random_tensor(2).cumsum(random(0, 2))


@autotest(n=20)
def test_topk():
    return random_tensor(2, random(3, 9)).topk(random(1, 4), 0)
