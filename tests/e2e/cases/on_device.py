"""How workers cope with what an accelerator does: late errors, threads for backward, slow connections."""

import time

import like_nccl
import stand_in
import torch as plain
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import _get_fast_path_sharding_prop_cache_stats as cache_stats

from autotest import Placement, all_placement, autotest, dual, raises, random_tensor, sbp, torch

like_nccl.slow_communicators(4)
like_nccl.nccl_dtypes()

EVERYONE = all_placement()[0]


def rows(layout=None, **options):
    return random_tensor(2, 4, 4, **options).to_global(EVERYONE, layout or sbp.split(0))


@autotest(n=1, auto_backward=False)
def test_a_first_random_op_on_some_ranks():
    return torch.rand_like(random_tensor(1, 4).to_global(Placement("standin", [1]), sbp.broadcast))


@autotest(n=2)
def test_a_slow_first_collective():
    return rows(sbp.partial_sum).to_global(sbp=sbp.broadcast)


@autotest(n=1, auto_backward=False)
def test_int16_is_refused():
    return rows(sbp.partial_sum, dtype=plain.int16).to_global(sbp=sbp.broadcast)


@autotest(n=1)
def test_fills_the_cache_of_the_backward_thread():
    return rows().sin()


@autotest(n=1, auto_backward=False)
def test_that_cache_is_cleared():
    leaf, seen = plain.zeros((), device="standin", requires_grad=True), []
    leaf.register_hook(lambda _: seen.append(cache_stats()))
    leaf.backward()
    assert seen == [(0, 0)]
    return rows().sin()


def doubled(x):
    if isinstance(x, DTensor):
        stand_in.trip_assert()
    return x * 2


@autotest(n=1)
def test_a_late_assert():
    return dual(doubled)(rows())


@autotest(n=2)
def test_sound_after_an_assert():
    return rows().sin()


def index(x, asserts):
    if not isinstance(x, DTensor):
        raise IndexError("out of range")
    if asserts:
        stand_in.trip_assert()
    return x


@autotest(n=1)
def test_an_assert_rejects_a_wrong_call():
    with raises(IndexError):
        dual(index)(rows(), asserts=True)


@autotest(n=1)
def test_a_wrong_call_is_accepted():
    with raises(IndexError):
        dual(index)(rows(), asserts=False)


@autotest(n=1)
def test_an_assert_outside_any_step():
    result = rows(requires_grad=False).sin()
    stand_in.trip_assert()
    return result


@autotest(n=2)
def test_sound_after_that():
    return rows().sin()


def stuck_in_backward(_):
    time.sleep(1000 * dist.get_rank())


def hangs_in_backward(x):
    y = x * 2
    if isinstance(y, DTensor):
        y.register_hook(stuck_in_backward)
    return y


@autotest(n=1)
def test_a_hang_on_the_backward_thread():
    return dual(hangs_in_backward)(rows())
