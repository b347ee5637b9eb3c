from autotest import autotest, random, random_tensor, torch


def indices(below, *shape):
    return random_tensor(shape=shape, low=0, high=below, dtype=int)


@autotest(n=13)
def test_slice():
    return random_tensor(2)[random(0, 3) :, :: random(1, 3)]


@autotest(n=13)
def test_write_through_a_slice():
    x = random_tensor(2)
    x[:2].zero_()
    return x


@autotest(n=13)
def test_index_select():
    rows = random(1, 9)
    return torch.index_select(random_tensor(2, rows), 0, indices(rows, random(1, 9)))


@autotest(n=13)
def test_gather():
    rows, columns = random(1, 9), random(1, 9)
    return torch.gather(random_tensor(2, rows, columns), 1, indices(columns, rows, random(1, 4)))


@autotest(n=13)
def test_index_add_in_place():
    size, count = random(1, 9), random(1, 5)
    return random_tensor(1, size).index_add_(0, indices(size, count), random_tensor(1, count))


@autotest(n=13)
def test_masked_fill():
    x = random_tensor(2)
    return x.masked_fill(random_tensor(shape=x.shape, dtype=bool), random(-2.0, 2.0))
