"""Right and faulty plans for each way to train that `check_model` knows. Each is a function of the dtype."""

from training_plans import accumulation, experts, masks, meshes, pipelines, precision, weights
from training_plans.registry import FAULTS, MISTAKES, RIGHT

__all__ = [
    "FAULTS",
    "MISTAKES",
    "RIGHT",
    "accumulation",
    "experts",
    "masks",
    "meshes",
    "pipelines",
    "precision",
    "weights",
]
