from autotest import autotest, choice_tensor, random, random_tensor, torch


@autotest(n=20)
def test_bernoulli():
    return torch.bernoulli(random_tensor(random(1, 3), low=0, high=1))


@autotest(n=13)
def test_bernoulli_of_certainties():
    return torch.bernoulli(choice_tensor([0.0, 1.0], (random(1, 9), random(1, 9))))


@autotest(n=13)
def test_bernoulli_as_a_mask():
    x = random_tensor(2)
    return x * torch.zeros(x.shape).to_global().bernoulli_(random(0.2, 0.8))
