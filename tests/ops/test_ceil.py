from autotest import autotest, random, random_dtype, random_tensor, torch


@autotest
def test_ceil():
    return torch.ceil(random_tensor(random(0, 5), low=-8, high=8))


@autotest(n=20)
def test_ceil_in_place():
    return random_tensor(dtype=random_dtype(["float", "half"]), nonfinite=True).ceil_()


@autotest(n=20)
def test_ceil_of_a_sum():
    return random_tensor(2, random(1, 40)).sum(0).ceil()
