"""The targets of a loss that a script computes outside its model."""

from typing import Any

import torch

from autotest._recording.script.events import ARGUMENTS, Labels
from autotest._recording.script.probe import Probe
from autotest._recording.script.tensors import has_own_dispatch, overwrite

LOSSES = (
    "cross_entropy",
    "nll_loss",
    "mse_loss",
    "l1_loss",
    "smooth_l1_loss",
    "huber_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
)


def labels_for(probe: Probe, loss: str, target: Any, reduction: Any, has_grad: bool) -> torch.Tensor | None:
    """Record the target. Returns the other run's, if the model's arguments have been replaced too."""
    if probe.depth or not probe.records() or type(target) is not torch.Tensor:
        return None
    if target.requires_grad or not target.ndim or has_own_dispatch(target) or target.numel() > 1 << 24:
        return None
    event = Labels(loss, probe.see(target, True), reduction == "mean", has_grad)
    if not probe.asks_for(ARGUMENTS):
        probe.emit(event)
        return None
    file = probe.ask(event).files.get("")
    return probe.store.get(file).to(target.device) if file else None


def hand_to_criterion(probe: Probe, module: torch.nn.Module, args: Any) -> None:
    """A script's own loss may be a module without weights. Those of torch call one of `LOSSES`."""
    if type(module).__module__.startswith("torch.") or not (
        args and getattr(args[0], "requires_grad", False)
    ):
        return
    for place, target in enumerate(args[1:], 1):
        if (
            taken := labels_for(probe, f"{type(module).__name__}[{place}]", target, "mean", True)
        ) is not None:
            overwrite(target, taken)
