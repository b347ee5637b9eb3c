from autotest import autotest, oneof, random, random_tensor, torch


@autotest
def test_broadcast_like():
    a, b, c = (random(1, 9) for _ in range(3))
    return torch.broadcast_like(random_tensor(3, oneof(1, a), oneof(1, b), c), random_tensor(3, a, b, c))


@autotest(n=20)
def test_broadcast_like_along_new_axes():
    a, b, c = (random(1, 9) for _ in range(3))
    return torch.broadcast_like(random_tensor(1, b), random_tensor(3, a, b, c), broadcast_axes=(0, 2))
