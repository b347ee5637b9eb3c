"""Bodies, steps, traces and compilations that take long or for ever. They are run at a timeout of 2."""

import os
import time

import pytest
import torch as plain
import torch._inductor.compile_fx  # now, so that no small budget goes into this import
import torch.distributed as dist
from torch._decomp import register_decomposition
from torch.distributed.tensor import DTensor

from autotest import autotest, dual, globaltest, random, random_tensor, sbp


def decomposed(name, seconds):
    """An op without a sharding rule, so that DTensor traces its decomposition for each choice of layouts."""

    @plain.library.custom_op(f"slow::{name}", mutates_args=())
    def op(x: plain.Tensor, y: plain.Tensor) -> plain.Tensor:
        return x + y

    op.register_fake(lambda x, y: plain.empty_like(x))
    overload = getattr(plain.ops.slow, name).default

    @register_decomposition(overload)
    def _(x, y):
        time.sleep(seconds * hasattr(x, "_spec"))
        return x + y

    def traced(x):
        return overload(x, x)

    return dual(traced)


# A split vector gives 4 choices of layouts, and a split tensor of five dimensions gives 36.
slow_to_trace, never_traced = decomposed("sound", 0.2), decomposed("endless", 1000)
WIDE = random(2, 1000)  # so that no trace is cached


def rows(*sizes):
    return random_tensor(len(sizes), *sizes, requires_grad=False).to_global(sbp=sbp.split(0))


def same(x):
    return x


def off_by_one(x):
    return x + 1


def sleeping(x):
    if isinstance(x, DTensor):
        time.sleep(1000)
    return x


def dying(x):
    if isinstance(x, DTensor):
        os._exit(3)
    return x


def endless_backend(graph, examples):
    time.sleep(1000 * dist.get_rank())
    return graph


@autotest(n=1)
def test_warming_up():
    return rows(4).sin()


@autotest
def test_endless_loop():
    rows(4).sin()
    while True:
        pass


@autotest
def test_endless_steps():
    x = dual(same, off_by_one)(rows(4))
    while True:
        x = x.sin().cos().abs()


@autotest(n=1)
def test_late_hang():
    x = rows(4)
    time.sleep(0.8)
    return dual(sleeping)(x)


@globaltest
def test_endless_global_body():
    x = dual(same, off_by_one)(rows(4))
    while True:
        time.sleep(0.05)
        x = x.sin()


@autotest(n=200)
def test_budget_ends_the_cases():
    return slow_to_trace(rows(WIDE))


@autotest(n=200)
def test_budget_holds_across_workers():
    return dual(dying)(slow_to_trace(rows(WIDE)))


@autotest
def test_budget_ends_in_a_sound_trace():
    return slow_to_trace(dual(same, off_by_one)(rows(2, 2, 2, 2, 3)))


@autotest
def test_budget_ends_before_any_comparison():
    return slow_to_trace(rows(2, 2, 2, 2, 4))


@autotest
def test_budget_ends_an_endless_trace():
    return never_traced(rows(4))


@autotest(n=1, check_graph=endless_backend, target="torch")
def test_budget_ends_an_endless_compilation():
    return rows(4).sin()


@autotest(n=200)
def check_slowly():
    return slow_to_trace(rows(WIDE))


@globaltest
def test_budget_is_shared_by_helpers():
    for _ in range(50):
        check_slowly()
    dual(same, off_by_one)(rows(4))


@pytest.fixture
def slow_fixture():
    time.sleep(2.5)


@autotest(n=3)
def test_afterwards(slow_fixture):
    return rows(4).sin()
