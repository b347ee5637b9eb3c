"""What the user does with a model in each step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from autotest._models.losses import Loss

Step = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Training:
    """The arguments of `check_model` that describe a step. It documents each of them."""

    loss: Loss
    optimizer: Callable[[Any], Any] | None = None
    before_step: Callable[[Any], Any] | None = None
    micro_batches: int = 1
    step: Step | None = None
    parallel_step: Step | None = None
    compute_dtype: torch.dtype | None = None
    reports_all: bool = False  # every kind of weight whose own gradient is wrong, and not only the first

    @property
    def own_step(self) -> Step | None:
        """The user's function that runs the parallel side, if there is one."""
        return self.parallel_step or self.step

    @property
    def own_step_name(self) -> str:
        return "parallel_step" if self.parallel_step else "step"
