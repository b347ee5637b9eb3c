"""Bugs of parallel training code that were used in the development of `check_model`.

Each is a switch in a plan that is sound without it.
"""

from planted_plans.realistic import data, expert, pipeline, sequence, tensor
from planted_plans.switches import faults_of

FAULTS = faults_of(data, expert, pipeline, sequence, tensor)
