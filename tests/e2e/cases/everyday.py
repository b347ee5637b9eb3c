"""pytest's everyday features, on several ranks."""

import logging
import os
import unittest
import warnings
from pathlib import Path

import pytest
import torch.distributed as dist

from autotest import autotest, globaltest, random, random_tensor, torch

few = autotest(n=3)


def log(name, text):
    with Path(f"{name}.log").open("a") as file:
        file.write(f"{text}\n")


def check():
    return random_tensor(2) * 2


@pytest.fixture(scope="session")
def for_the_session():
    log("session", f"up {dist.get_rank()}")
    yield
    log("session", f"down {dist.get_rank()}")


@pytest.fixture
def for_each_test(for_the_session, request):
    log("function", f"{request.node.name} {dist.get_rank()}")


@few
def test_fixtures(for_each_test, tmp_path, capsys):
    print("seen by capsys")
    assert capsys.readouterr().out == "seen by capsys\n"
    log("tmp_path", tmp_path)
    return check()


def test_undecorated():
    log("undecorated", os.environ.get("RANK"))


@pytest.mark.single_rank
def test_single_rank():
    log("single_rank", "once")


def test_undecorated_fails_on_rank_1():
    assert os.environ.get("RANK") != "1"


@autotest(n=8)
def test_draws(for_each_test):
    x = random_tensor(2, random(1, 20))
    log(f"draws{dist.get_rank()}", (x.shape, x.sbp, x.reference.sum().item(), torch.rand(1).tolist()))
    return x


@globaltest
def test_prints():
    print(f"hello from {dist.get_rank()}")
    logging.getLogger().warning("logged by %d", dist.get_rank())
    raise ValueError("on every rank")


@few
def test_skip_on_one_rank():
    if dist.get_rank() == 1:
        pytest.skip("not here")
    return check().sum().to_global()


@pytest.fixture
def skipping():
    if dist.get_rank() == 1:
        pytest.skip("not here")


@few
def test_skip_in_a_fixture_on_one_rank(skipping):
    return check()


@few
def test_xfail_on_one_rank():
    if dist.get_rank() == 1:
        pytest.xfail("not here")
    return check()


@pytest.mark.xfail(strict=True)
@few
def test_marked_xfail():
    assert dist.get_rank() == 0
    return check()


@pytest.fixture
def failing():
    assert dist.get_rank() == 0, "no fixture here"
    dist.barrier()


@few
def test_fixture_fails_on_one_rank(failing):
    return check()


@autotest(min_ranks=64)
def test_needs_more_ranks():
    return check()


@pytest.mark.parametrize("word", {"one", "two", "three"})
@globaltest
def test_parameters_from_a_set(word):
    words = [None] * dist.get_world_size()
    dist.all_gather_object(words, word)
    assert set(words) == {word}


class TestUnittest(unittest.TestCase):
    def setUp(self):
        self.factor = 2

    @few
    def test_method(self):
        return check() * self.factor

    @globaltest
    def test_subtests(self):
        for number in range(2):
            with self.subTest(number=number):
                self.assertLess(number + dist.get_rank(), 2)


@few
def test_compares_nothing():
    random_tensor()


@few
def test_always_rejected():
    return random_tensor(1, 2) + random_tensor(1, 3)


@autotest(n=5)
def test_mostly_rejected():
    warnings.warn(UserWarning("the test's own"), stacklevel=1)
    return random_tensor(1, 2) + random_tensor(1, random(2, 9))


@few
def helper():
    return check()


def test_helper_outside_a_decorated_test():
    helper()
