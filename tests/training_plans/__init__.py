"""Right and faulty plans for each way to train that `check_model` knows. Each is a function of the dtype."""

from training_plans import accumulation, experts, masks, meshes, pipelines, precision, weights
from training_plans.registry import PLANS, runs

__all__ = ["PLANS", "accumulation", "experts", "masks", "meshes", "pipelines", "precision", "runs", "weights"]
