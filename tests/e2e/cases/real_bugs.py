"""Silent bugs of DTensor in torch 2.13. No test names a layout, and sizes start large."""

from autotest import autotest, choice_tensor, random, random_tensor, torch

F = torch.nn.functional
CASES = 15  # each bug shows within the first 7


def size():
    return random(1, 31)


@autotest(n=CASES)
def test_mse_loss():
    n = size()
    return F.mse_loss(random_tensor(1, n), random_tensor(1, n))


@autotest(n=CASES)
def test_cross_entropy():
    n, classes = size(), size()
    labels = choice_tensor([-100, *range(classes.value())], n)
    return F.cross_entropy(random_tensor(2, n, classes), labels)


@autotest(n=CASES)
def test_vector_times_matrix():
    k = size()
    return random_tensor(1, k) @ random_tensor(2, k, size())


@autotest(n=CASES)
def test_conv1d():
    channels = size()
    return F.conv1d(random_tensor(3, size(), channels, size()), random_tensor(3, size(), channels, 1))


@autotest(n=CASES)
def test_norm_then_sum():
    return random_tensor(2, size(), size()).norm(dim=0).sum()


@autotest(n=CASES)
def test_item():
    random_tensor(1, size()).sum().item()


@autotest(n=CASES)
def test_write_through_a_slice():
    x = random_tensor(1, size())
    x[:2].zero_()
    return x


@autotest(n=CASES)
def test_batch_norm():
    features = size()
    mean = random_tensor(1, features, requires_grad=False)
    variance = random_tensor(1, features, low=0.5, requires_grad=False)
    return F.batch_norm(random_tensor(2, size() + 1, features), mean, variance, training=True)


@autotest(n=CASES)
def test_index_add():
    n, k = size(), size()
    index = random_tensor(1, k, low=0, high=n, dtype=int)
    return random_tensor(1, n).index_add_(0, index, random_tensor(1, k))


@autotest(n=CASES)
def test_topk():
    return random_tensor(2, size() + 1, size()).topk(random(1, 3), 0)


@autotest
def test_argmax():
    return random_tensor(2, size(), size()).argmax()


@autotest(n=CASES)
def test_max():
    return random_tensor(1, size(), nonfinite=True).max()


@autotest(n=CASES)
def test_fill():
    return random_tensor(1, size()).fill_(5)


@autotest(n=CASES)
def test_add_integers():
    n = size()
    return random_tensor(1, n, dtype=int) + random_tensor(1, n, dtype=int)


@autotest(n=CASES)
def test_vector_norm():
    return torch.linalg.vector_norm(random_tensor(1, size()), float("inf"))


@autotest(n=CASES)
def test_bernoulli():
    return torch.bernoulli(random_tensor(1, size(), low=0, high=1))
