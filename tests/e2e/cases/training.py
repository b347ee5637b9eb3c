"""Runs the plans of `training_plans` that are for this number of ranks."""

import os

import pytest
import torch
from training_plans import PLANS, runs

from autotest import globaltest


@pytest.mark.parametrize(
    ("name", "dtype", "seed"), runs(int(os.environ["PLAN_RANKS"]), int(os.environ.get("PLAN_SEEDS", "0")))
)
@globaltest
def test_plan(name, dtype, seed):
    """A test's seed comes from its parameters."""
    PLANS[name].run(getattr(torch, dtype))
