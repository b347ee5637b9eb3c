from autotest import autotest, random, random_tensor, torch


@autotest(n=13)
def test_transpose():
    return random_tensor(3).transpose(random(0, 3), random(-3, 0))


@autotest(n=13)
def test_reshape():
    a, b, c = (random(1, 7) for _ in range(3))
    return random_tensor(3, a, b, c).reshape(a * b, c)


@autotest(n=13)
def test_squeeze_and_unsqueeze():
    return random_tensor(2).unsqueeze(random(0, 3)).squeeze()


@autotest(n=13)
def test_expand():
    return random_tensor(2, 1).expand(random(2, 9), -1)


@autotest(n=2)
def test_unflatten_of_nothing():
    return random_tensor(2, random(1, 9), 0).unflatten(1, (2, 0, 0, 0))


@autotest(n=13)
def test_cat():
    columns = random(1, 9)
    return torch.cat([random_tensor(2, random(1, 5), columns), random_tensor(2, random(1, 5), columns)])


@autotest(n=13)
def test_split():
    return random_tensor(2).split(random(1, 4), random(0, 2))


@autotest(n=13)
def test_redistribute():
    return random_tensor(2).to_global().to_global()
