from autotest import autotest, random, random_dtype, random_tensor, torch


@autotest
def test_bmm():
    b, m, k, n = (random(1, 9) for _ in range(4))
    return torch.bmm(random_tensor(3, b, m, k), random_tensor(3, b, k, n))


@autotest(n=20)
def test_bmm_in_other_dtypes():
    b, m, k, n = (random(1, 9) for _ in range(4))
    dtype = random_dtype(["half", torch.float64])
    return torch.bmm(random_tensor(3, b, m, k, dtype=dtype), random_tensor(3, b, k, n, dtype=dtype))
