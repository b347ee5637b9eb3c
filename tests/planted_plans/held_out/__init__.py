"""Bugs of parallel training code, written without knowledge of how `check_model` works.

Each is a switch in a plan that is sound without it. They measure the miss rate only as long as no change
to `check_model` is made for one of them.
"""

from planted_plans.held_out import data, expert, pipeline, sequence, tensor
from planted_plans.switches import faults_of

FAULTS = faults_of(data, expert, pipeline, sequence, tensor)
