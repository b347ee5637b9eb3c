"""Runs the share of the faults and of the sound checks that the environment asks for."""

import os

import pytest
import torch
from planted_plans.selection import run, selected

from autotest import globaltest


@pytest.mark.parametrize(("what", "name", "dtype", "seed"), selected(os.environ["PLANTED_PLANS"]))
@globaltest
def test_it(what, name, dtype, seed):
    """A test's seed comes from its parameters."""
    run(what, name, getattr(torch, dtype), seed)
