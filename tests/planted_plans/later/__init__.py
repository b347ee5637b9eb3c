"""Bugs of parallel training code, written without knowledge of how `check_model` works.

Each is a switch in a plan that is sound without it.
"""

from planted_plans.later import data, expert, pipeline, sequence, tensor
from planted_plans.later.switches import FAULTS, UNHARMED

__all__ = ["FAULTS", "UNHARMED", "data", "expert", "pipeline", "sequence", "tensor"]
