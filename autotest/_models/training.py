"""What the user does with a model in each step."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from autotest._models.losses import Loss
from autotest._proxy.tensors.running import UsageError
from autotest._recording.capture.optimizers import Stepper
from autotest._recording.format import Driver

StepFunction = Callable[[Any, Any], Any]
STEP = Driver.SHARED.value  # the name under which a generation has its result


def call(model: Any, batch: Any) -> Any:
    if isinstance(batch, torch.Tensor):
        return model(batch)
    return model(**batch) if isinstance(batch, Mapping) else model(*batch)


@dataclass(frozen=True)
class Training:
    """The arguments of `check_model` that describe a step. It documents each of them."""

    loss: Loss
    optimizer: Callable[[Any], Any] | None = None
    before_step: Callable[[Any], Any] | None = None
    micro_batches: int = 1
    step: StepFunction | None = None
    parallel_step: StepFunction | None = None
    compute_dtype: torch.dtype | None = None
    adds_inputs: bool = True  # further steps run, with weights and batches that reveal more

    @property
    def own_step(self) -> StepFunction | None:
        """The user's function that runs the parallel side, if there is one."""
        return self.parallel_step or self.step

    @property
    def driver(self) -> Driver:
        """Of the parallel side."""
        if self.parallel_step:
            return Driver.OWN
        return Driver.SHARED if self.step else Driver.OURS

    @property
    def own_step_name(self) -> str:
        return self.driver.value

    def stepper(self, parameters: Iterable[torch.Tensor]) -> Stepper:
        assert self.optimizer is not None
        made = self.optimizer(iter(parameters))
        parts = made if isinstance(made, tuple | list) and len(made) == 2 else [made]
        is_reversed = isinstance(parts[0], torch.optim.lr_scheduler.LRScheduler)
        if is_reversed or not all(callable(getattr(part, "step", None)) for part in parts):
            raise UsageError(
                "check_model: optimizer(parameters) must return an optimizer, or the pair "
                f"(optimizer, scheduler), got {' '.join(repr(made).split()):.200}"
            )
        if isinstance(parts[-1], torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise UsageError(
                "check_model: a scheduler is stepped without arguments, and ReduceLROnPlateau needs a metric"
            )
        return Stepper(*parts)
