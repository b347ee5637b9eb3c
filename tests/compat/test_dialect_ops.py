"""Four ops in OneFlow's dialect, in both of its styles. They run on any target."""

import unittest

from autotest.compat.oneflow import *


@autotest(n=1)
def _test_ceil(test_case, ndim, placement, sbp):
    sizes = [random(1, 3) * 8 for _ in range(ndim)]
    return torch.ceil(random_tensor(ndim, *sizes, low=-4, high=4).to_global(placement=placement, sbp=sbp))


@autotest(n=1)
def _test_bmm(test_case, placement, left_sbp, right_sbp):
    batch, inner = random(1, 3) * 8, random(1, 3).to(int).value() * 8
    left = random_tensor(ndim=3, dim0=batch, dim1=8, dim2=inner).to_global(placement, left_sbp)
    right = random_tensor(ndim=3, dim0=batch, dim1=inner, dim2=8).to_global(placement, right_sbp)
    return torch.bmm(left, right)


@autotest(n=1, auto_backward=False)
def _test_bernoulli(test_case, placement, sbp):
    # Chances of 0 and 1 have one right answer.
    chances = choice_tensor([0, 1], (8, 8), dtype=torch.float32).to_global(placement, sbp)
    return torch.bernoulli(chances)


@autotest(n=1, check_graph="ValidatedFalse")
def _test_broadcast_like(test_case, placement, sbp, like_sbp):
    rows = random(1, 3) * 8
    x = random_tensor(2, rows, 1).to_global(placement, sbp)
    like = random_tensor(2, rows, 8, requires_grad=False).to_global(placement, like_sbp)
    return torch.broadcast_like(x, like, broadcast_axes=(1,))


class TestGlobalOps(flow.unittest.TestCase):
    @globaltest
    def test_ceil(test_case):
        ndim = random(1, 4).to(int).value()
        for placement in all_placement():
            for sbp in all_sbp(placement, max_dim=ndim):
                _test_ceil(test_case, ndim, placement, sbp)

    @globaltest
    def test_bmm(test_case):
        for placement in all_placement():
            for sbp in all_sbp(placement, max_dim=3):
                _test_bmm(test_case, placement, sbp, sbp)
                _test_bmm(test_case, placement, sbp, random_sbp(placement, max_dim=3))

    @globaltest
    def test_bernoulli(test_case):
        for placement in all_cpu_placement():
            for sbp in all_sbp(placement, max_dim=2, except_partial_sum=True):
                _test_bernoulli(test_case, placement, sbp)

    @globaltest
    def test_broadcast_like(test_case):
        for placement in all_placement():
            for sbp in all_sbp(placement, max_dim=1):
                _test_broadcast_like(test_case, placement, sbp, random_sbp(placement, max_dim=2))


@flow.unittest.skip_unless_1n1d()
class TestOneDevice(flow.unittest.TestCase):
    @autotest(n=5)
    def test_ceil(test_case):
        return random_tensor(low=-4, high=4).to(random_device()).ceil()

    @autotest(n=5)
    def test_bmm(test_case):
        device, batch, inner = random_device(), random(2, 6), random(2, 6)
        left = random_tensor(ndim=3, dim0=batch, dim2=inner).to(device)
        return left.bmm(random_tensor(ndim=3, dim0=batch, dim1=inner).to(device))

    @profile(torch.ceil)
    def profile_ceil(test_case):
        torch.ceil(torch.ones(1000, 1000))


if __name__ == "__main__":
    unittest.main()
