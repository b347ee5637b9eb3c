"""Tests in OneFlow's dialect with planted faults. `test_findings.py` runs them."""

import unittest

import numpy as np
from torch.distributed.tensor import DTensor

from autotest import dual
from autotest.compat.oneflow import *


def same(x):
    return x * 1


def with_local(x, change):
    return DTensor.from_local(
        change(x.to_local()), x.device_mesh, x.placements, shape=x.shape, stride=x.stride()
    )


def wrong_on_columns(x):
    return x + 1 if x.placements[0].is_shard(1) else x * 1


def local_relu(x):
    return with_local(x, torch.relu)


def wrong_on_rank_one(x):
    return with_local(x, lambda local: local + flow.env.get_rank())


def scaled(factor):
    return dual(same, lambda x: x * factor)


@autotest(n=1)
def _test_columns(test_case, placement, sbp):
    x = random_tensor(2, random(1, 5) * 8, random(1, 5) * 8).to_global(placement, sbp)
    return dual(same, wrong_on_columns)(x)


def on_all(layout):
    return random_tensor(2, 8, 8, low=1, high=2).to_global(flow.placement.all("cpu"), layout)


class TestPlanted(flow.unittest.TestCase):
    @globaltest
    def test_helper(test_case):
        for placement in all_placement():
            for sbp in all_sbp(placement, max_dim=2):
                _test_columns(test_case, placement, sbp)

    @autotest(n=2)
    def test_terms(test_case):
        return dual(torch.relu, local_relu)(on_all(flow.sbp.partial_sum))

    @autotest(n=1)
    def test_replica(test_case):
        return dual(same, wrong_on_rank_one)(on_all(flow.sbp.broadcast))

    @autotest(n=1, check_allclose=False)
    def test_shape(test_case):
        return dual(same, lambda x: x[None])(on_all(flow.sbp.broadcast))

    @autotest(n=2, check_allclose=False)
    def test_shapes_only(test_case):
        y = scaled(2)(on_all(flow.sbp.split(0)))
        np.testing.assert_array_equal(y.oneflow.numpy(), 2 * y.pytorch.detach().numpy())
        return y, dual(same, wrong_on_rank_one)(on_all(flow.sbp.broadcast)), torch.bernoulli(y * 0 + 0.5)

    @autotest()
    def test_defaults(test_case):
        x, y = (random_tensor(2, 4, 4).to(random_device()) for _ in range(2))
        return scaled(1 + 5e-5)(x), dual(same, lambda each: each.double())(y)

    @autotest(n=1)
    def test_beyond_the_tolerance(test_case):
        return scaled(1 + 3e-4)(on_all(flow.sbp.broadcast))

    @autotest(n=1, rtol=0, atol=0)
    def test_exact(test_case):
        return scaled(1 + 2e-7)(on_all(flow.sbp.broadcast))

    @autotest(n=1, check_dtype=True)
    def test_dtype(test_case):
        return dual(same, lambda x: x.double())(on_all(flow.sbp.broadcast))

    @autotest(n=1, check_grad_use_random_data=False)
    def test_gradient(test_case):
        return dual(same, lambda x: 2 * x - x.detach())(on_all(flow.sbp.broadcast))

    @autotest(n=1)
    def test_no_gradient(test_case):
        return random_tensor() > 0

    @globaltest
    def test_cuda(test_case):
        random_tensor().to_global(flow.placement.all("cuda"), flow.sbp.broadcast)

    @profile(torch.relu)
    def test_timing(test_case):
        raise AssertionError("a timing is not run")


class TestGraph(flow.unittest.TestCase):
    @autotest(n=1, check_graph=True)
    def test_compiled(test_case):
        return random_tensor(2, 4, 4).sin()

    @autotest(n=1, check_graph="ValidatedFalse")
    def test_never_compiled(test_case):
        return random_tensor(2, 4, 4).sin()


if __name__ == "__main__":
    unittest.main()
