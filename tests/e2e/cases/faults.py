"""Each way in which one rank can fail. It is always the last rank, and only on tensors with three rows."""

import ctypes
import os
import re
import signal
import time

import pytest
import torch as plain
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from autotest import all_placement, autotest, dual, globaltest, random_tensor, sbp

MESH = all_placement()[1 if os.environ.get("TWO_AXES") else 0]


def is_last():
    return dist.get_rank() == dist.get_world_size() - 1


def exception(group):
    raise ValueError("planted")


def segfault(group):
    ctypes.string_at(0)


def clean_exit(group):
    print("last words")
    os._exit(0)


def kill(group):
    os.kill(os.getpid(), signal.SIGKILL)


def sleep(group):
    time.sleep(1000)


def loop_holding_the_gil(group):
    re.match(r"(a+)+$", "a" * 80 + "b")


def other_kind(group):
    dist.broadcast(plain.ones(2), group_src=0, group=group)


def other_size(group):
    dist.all_reduce(plain.ones(3), group=group)


def other_dtype(group):
    dist.all_reduce(plain.ones(2, dtype=plain.int32), group=group)


def other_reduce_op(group):
    dist.all_reduce(plain.ones(2), dist.ReduceOp.MAX, group)


def no_collective(group):
    pass


FAULTS = [
    *(exception, segfault, clean_exit, kill, sleep, loop_holding_the_gil),
    *(other_kind, other_size, other_dtype, other_reduce_op, no_collective),
]


def double(x, fault):
    if isinstance(x, DTensor):
        group = x.device_mesh.get_group(x.device_mesh.ndim - 1)
        if is_last() and len(x) == 3:
            fault(group)
        else:
            dist.all_reduce(plain.ones(2), group=group)
    return x * 2


def rows(count):
    return random_tensor(2, count, 2).to_global(
        MESH, sbp=[sbp.split(0)] * len(plain.tensor(MESH.ranks).shape)
    )


@autotest(n=1)
def check_double(count, fault):
    return dual(double)(rows(count), fault)


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
@globaltest
def test_fault(fault):
    for count in (4, 3, 8):
        check_double(count, fault)


def same(x):
    return x


def off_by_one(x):
    return x + 1


@autotest(n=3)
def test_finding_before_a_crash():
    return dual(double)(dual(same, off_by_one)(rows(3)), kill)


def receiving(x):
    if isinstance(x, DTensor) and is_last():
        raise ValueError("planted")
    if isinstance(x, DTensor):
        dist.recv(plain.ones(1), dist.get_world_size() - 1)
    return x


@autotest(n=1)
def test_exception_while_a_peer_receives():
    return dual(receiving)(rows(4))


@autotest(n=3)
def test_exception_in_the_body():
    x = rows(4) + 1
    assert not is_last(), "planted"
    return x.sum(0).to_global()


@globaltest
def test_crash_in_the_body():
    rows(4).exp()
    dual(same, off_by_one)(rows(4))
    if is_last():
        os._exit(3)


@pytest.fixture
def crashing():
    if is_last():
        os._exit(0)


@autotest(n=1)
def test_crash_in_a_fixture(crashing):
    return rows(4) + 1


@autotest(n=1)
def test_slow_import(tmp_path, monkeypatch):
    (tmp_path / "slow_to_import.py").write_text("import time\ntime.sleep(4.5)\n")
    monkeypatch.syspath_prepend(tmp_path)
    __import__("slow_to_import")
    return rows(4) + 1


@autotest(n=3)
def test_afterwards():
    return dual(double)(rows(8), exception)
