"""Right and faulty plans for each way to train that `check_model` knows. Each is a function of the dtype."""

from training_plans import (
    accumulation,
    experts,
    generation,
    masks,
    meshes,
    optimizers,
    pipelines,
    precision,
    results,
    weights,
    zeros,
)
from training_plans.registry import PLANS, runs

__all__ = [
    "PLANS",
    "accumulation",
    "experts",
    "generation",
    "masks",
    "meshes",
    "optimizers",
    "pipelines",
    "precision",
    "results",
    "runs",
    "weights",
    "zeros",
]
