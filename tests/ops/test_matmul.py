from autotest import autotest, random, random_tensor, torch


@autotest(n=20)
def test_mm():
    m, k, n = (random(1, 9) for _ in range(3))
    return random_tensor(2, m, k) @ random_tensor(2, k, n)


@autotest(n=13)
def test_vector_times_matrix():
    k = random(1, 9)
    return random_tensor(1, k) @ random_tensor(2, k)


@autotest(n=13)
def test_dot():
    k = random(1, 9)
    return torch.dot(random_tensor(1, k), random_tensor(1, k))


@autotest(n=13)
def test_addmm():
    m, k, n = (random(1, 9) for _ in range(3))
    return torch.addmm(
        random_tensor(1, n), random_tensor(2, m, k), random_tensor(2, k, n), beta=random(0.0, 2.0)
    )
