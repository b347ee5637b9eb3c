"""Runs the share of the faults and of the sound checks that the environment asks for."""

import os

import pytest
import torch
from planted_plans.plans import run_sound
from planted_plans.selection import FAULTS, selected

from autotest import globaltest


@pytest.mark.parametrize(("what", "name", "dtype", "seed"), selected(os.environ["PLANTED_PLANS"]))
@globaltest
def test_it(what, name, dtype, seed):
    """A test's seed comes from its parameters."""
    if what == "sound":
        run_sound(name, getattr(torch, dtype), seed)
    else:
        FAULTS[what][seed].run(getattr(torch, dtype))
