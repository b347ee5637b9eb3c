"""A module as an argument of a step: its code stays put, and its tensors are the step's inputs."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

_TORCHS_OWN = ("_parameters", "_buffers", "_modules", "_non_persistent", "_flat_weight")


class ModuleState(dict[str, Any]):
    """A module's parameters and buffers by name, with the module that uses them on each side."""

    modules: dict[str, torch.nn.Module]
    origins: dict[str, Any] | None = None  # for each side, the class and arguments that would rebuild it
    keepers: dict[str, Callable[..., None]]  # for each side's first run: takes the attributes that it set


def plain_attributes(module: torch.nn.Module) -> dict[tuple[str, str], Any]:
    """The settings of a module and its children. A child's mode counts only where it is not the module's."""
    return {
        (name, key): each if key != "training" else each == module.training
        for name, part in module.named_modules()
        for key, each in vars(part).items()
        if isinstance(each, int | float | str | None) and not key.startswith("_")
    }


def named_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    parameters = module.named_parameters(remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(remove_duplicate=False)])


def with_tensors(module: torch.nn.Module, tensors: Mapping[str, Any], prefix: str = "") -> torch.nn.Module:
    """A copy of the module and its children that holds `tensors`, and shares all else."""
    twin = object.__new__(getattr(type(module), "plain_class", type(module)))
    vars(twin).update(vars(module))
    vars(twin).pop("_target_attributes", None)
    for kind in ("_parameters", "_buffers"):
        vars(twin)[kind] = {name: tensors.get(prefix + name, own) for name, own in vars(module)[kind].items()}
    vars(twin)["_modules"] = {
        name: child if child is None else with_tensors(child, tensors, f"{prefix}{name}.")
        for name, child in module._modules.items()
    }
    vars(twin)["_non_persistent_buffers_set"] = copy.copy(module._non_persistent_buffers_set)
    return twin


def call_first(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@dataclass(frozen=True)
class WithModules:
    """Calls `function` with a real module for each `ModuleState` among the arguments."""

    function: Callable[..., Any]
    side: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        built: list[tuple[ModuleState, torch.nn.Module]] = []

        def build(node: Any) -> Any:
            if isinstance(node, ModuleState):
                built.append((node, with_tensors(node.modules[self.side], node)))
                return built[-1][1]
            if type(node) is dict:
                return {key: build(each) for key, each in node.items()}
            return type(node)(map(build, node)) if type(node) in (list, tuple) else node

        result = self.function(*build(args), **build(kwargs))
        for state, module in built:
            with torch.no_grad():
                for name, now in module.named_buffers(remove_duplicate=False):
                    if name in state and now is not state[name]:  # as by `self.count = self.count + 1`
                        state[name].copy_(now)
            if keep := state.keepers.pop(self.side, None):
                befores = dict(state.modules[self.side].named_modules())
                for name, part in module.named_modules():
                    for key, after in vars(part).items() if name in befores else ():
                        if not key.startswith(_TORCHS_OWN) and after is not (
                            before := vars(befores[name]).get(key)
                        ):
                            keep(name, key, before, after)
        return result
