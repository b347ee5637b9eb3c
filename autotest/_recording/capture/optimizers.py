"""Read an optimizer's settings and state, and tell which weight each belongs to."""

import numbers
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autotest._core.objects.nests import Survey
from autotest._recording.capture.values import local_part, results_in
from autotest._recording.format import GroupSettings

STEP_COUNTER = "step counter"
NEXT = " for the next step"  # ends the label of a setting as the scheduler has left it
# These choose an implementation, and not what it computes.
_IMPLEMENTATION = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


def _as_json(value: Any) -> Any:
    """Numbers, texts and lists of them. Anything else is no setting that two runs could share."""
    if isinstance(value, torch.Tensor):
        return local_part(value).item() if value.numel() == 1 else None
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, bool | str | int):
        return value
    return float(value) if isinstance(value, numbers.Real) else None


def _optimizers_in(root: Any) -> list[Any]:
    """The optimizer and those that it wraps, as `ZeroRedundancyOptimizer` does, with the outer ones first."""
    survey = Survey({"": root}, closures=False, whole=lambda node: isinstance(node, torch.nn.Module))
    found = {id(node): node for node in survey.found.values() if isinstance(node, torch.optim.Optimizer)}
    for outer in list(found.values()):  # torch's own wrappers are closed to a survey
        inner = [value for value in vars(outer).values() if isinstance(value, torch.optim.Optimizer)]
        found |= {id(optimizer): optimizer for optimizer in inner}
    return [optimizer for optimizer in list(found.values()) or [root] if hasattr(optimizer, "param_groups")]


@dataclass
class Stepper:
    """What the user's `optimizer` has returned."""

    optimizer: Any
    scheduler: Any = None

    def step(self) -> dict[torch.Tensor, GroupSettings]:
        """Take a step of both. Returns the settings of each tensor that the optimizer holds."""
        self.optimizer.step()
        settings: dict[torch.Tensor, GroupSettings] = {}
        for tensor, optimizer, group in self.held():
            declared = [*getattr(optimizer, "defaults", ()), "initial_lr", STEP_COUNTER]
            settings.setdefault(tensor, GroupSettings(type(optimizer).__name__, _values(group), declared))
            if state := getattr(optimizer, "state", {}).get(tensor):
                settings[tensor].optimizer = type(optimizer).__name__
                if isinstance(state, Mapping) and "step" in state:
                    settings[tensor].values[STEP_COUNTER] = _as_json(state["step"])
        if self.scheduler is not None:
            self.scheduler.step()
        for tensor, _, group in self.held():
            for label, value in _values(group).items():
                settings[tensor].values.setdefault(label + NEXT, value)
        return settings

    def held(self) -> Iterator[tuple[torch.Tensor, Any, Mapping[str, Any]]]:
        for optimizer in _optimizers_in(self.optimizer):
            for group in optimizer.param_groups:
                for tensor in group["params"]:
                    yield tensor, optimizer, group

    def state(self) -> dict[str, dict[torch.Tensor, torch.Tensor]]:
        """The state of each tensor, by a label such as "state exp_avg". Step counters are settings."""
        found: dict[str, dict[torch.Tensor, torch.Tensor]] = defaultdict(dict)
        for tensor, optimizer, _ in self.held():
            state = getattr(optimizer, "state", {}).get(tensor)
            for name, entry in state.items() if isinstance(state, Mapping) else ():
                for path, value in results_in(entry) if name != "step" else ():
                    found[f"state {name}{path}"][tensor] = value.detach()
        return dict(found)

    def scheduler_state(self) -> dict[str, Any] | None:
        """Its lists have an entry for each group, and two right runs may group their weights differently."""
        if self.scheduler is None:
            return None
        state = self.scheduler.state_dict() if hasattr(self.scheduler, "state_dict") else {}
        return {
            name: sorted(map(_as_json, value.items()), key=str)
            if isinstance(value, dict)
            else _as_json(value)
            for name, value in state.items()
            if not name.startswith("_") and not isinstance(value, list)
        }


def _values(group: Mapping[str, Any]) -> dict[str, Any]:
    return {str(name): _as_json(value) for name, value in group.items() if name not in _IMPLEMENTATION}


def master_copies(stepper: Stepper, parameters: Sequence[torch.Tensor]) -> dict[torch.Tensor, torch.Tensor]:
    """For each parameter that the optimizer does not hold, the copy that it holds instead, if there is one.

    Call it before the first step, while a copy in a higher precision still has its parameter's values.
    """
    held = dict.fromkeys(tensor for tensor, _, _ in stepper.held())
    own = dict.fromkeys(parameters)
    free, copies = [tensor for tensor in held if tensor not in own], {}
    for parameter in (tensor for tensor in own if tensor not in held):
        local = local_part(parameter).detach()
        for index, candidate in enumerate(free):
            values = local_part(candidate).detach()
            if candidate.shape == parameter.shape and torch.equal(values.to(local), local):
                copies[parameter] = free.pop(index)
                break
    return copies
