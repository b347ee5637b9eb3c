"""A module as an argument of a step: its code stays put, and its tensors are the step's inputs."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch


class ModuleState(dict[str, Any]):
    """A module's parameters and buffers by name, with the module that uses them on each side."""

    modules: dict[str, torch.nn.Module]
    origins: dict[str, Any] | None = (
        None  # for each side: the class, and the arguments that it was called with
    )


def named_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    parameters = module.named_parameters(remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(remove_duplicate=False)])


def with_tensors(module: torch.nn.Module, tensors: Mapping[str, Any], prefix: str = "") -> torch.nn.Module:
    """A copy of the module and its children that holds `tensors`, and shares all else."""
    twin = object.__new__(getattr(type(module), "plain_class", type(module)))
    vars(twin).update(vars(module))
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

        def build(each: Any) -> Any:
            if not isinstance(each, ModuleState):
                return each
            built.append((each, with_tensors(each.modules[self.side], each)))
            return built[-1][1]

        result = self.function(*map(build, args), **{name: build(each) for name, each in kwargs.items()})
        with torch.no_grad():
            for state, module in built:
                for name, now in module.named_buffers(remove_duplicate=False):
                    if name in state and now is not state[name]:  # as by `self.count = self.count + 1`
                        state[name].copy_(now)
        return result
