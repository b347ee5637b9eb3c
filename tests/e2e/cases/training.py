"""Runs the plans of `training_plans` that are for this number of ranks."""

import os

import pytest
import torch
from training_plans import FAULTS, MISTAKES, RIGHT

from autotest import globaltest

PLANS = RIGHT | FAULTS | MISTAKES
RANKS, SEEDS = int(os.environ["PLAN_RANKS"]), int(os.environ.get("PLAN_SEEDS", "1"))


@pytest.mark.parametrize(
    ("name", "dtype", "seed"),
    [
        (name, dtype, seed)
        for name, plan in PLANS.items()
        for dtype in (["float32"] if name in MISTAKES else ["float32", "bfloat16"])
        for seed in range(SEEDS if name in RIGHT else 1)
        if plan.ranks == RANKS
    ],
)
@globaltest
def test_plan(name, dtype, seed):
    """A test's seed comes from its parameters."""
    PLANS[name].run(getattr(torch, dtype))
