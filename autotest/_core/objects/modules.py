"""A module as an argument of a step: its code stays put, and its tensors are the step's inputs."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

TARGETS_OWN = "_target_attributes"  # on a module: by full name, the attributes that differ on the target
SHARED: Any = object()  # among those: the target has the module's own, not that of the target's class
ABSENT: Any = object()  # and: the target has no such attribute
_NOT_THE_USERS = frozenset(vars(torch.nn.Module())) - {"training"} | {TARGETS_OWN, "_twin", "_compare"}


class ModuleState(dict[str, Any]):
    """A module's parameters, buffers and attributes with dual tensors, by full name."""

    modules: dict[str, torch.nn.Module]  # for each side, the module that uses them, with its other attributes
    origins: dict[str, Any] | None = None  # for each side, the class and arguments that would rebuild it


def own_attributes(module: torch.nn.Module) -> dict[str, Any]:
    """The module's attributes that are no parameter, buffer, child or hook."""
    return {
        name: value
        for name, value in vars(module).items()
        if name not in _NOT_THE_USERS and not name.startswith("_flat_weight")
    }


def set_attribute(module: torch.nn.Module, full_name: str, value: Any) -> None:
    """Set or, for `ABSENT`, delete an attribute of the module or of a child, if there is that child."""
    owner, _, name = full_name.rpartition(".")
    if (part := dict(module.named_modules(remove_duplicate=False)).get(owner)) is not None:
        vars(part).pop(name, None) if value is ABSENT else vars(part).update({name: value})


def plain_attributes(module: torch.nn.Module) -> dict[tuple[str, str], Any]:
    """The settings of a module and its children. A child's mode counts only where it is not the module's."""
    return {
        (name, key): value if key != "training" else value == module.training
        for name, part in module.named_modules()
        for key, value in vars(part).items()
        if isinstance(value, int | float | str | None) and not key.startswith("_")
    }


def named_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    parameters = module.named_parameters(remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(remove_duplicate=False)])


def move_to(module: torch.nn.Module, device: str) -> torch.nn.Module:
    """`module.to(device)`, after which tied weights are still tied and all have their attributes.

    For a back end from outside torch, `to` may replace each parameter by a new one.
    """
    before, moved = named_tensors(module), dict[int, torch.Tensor]()
    for name, tensor in named_tensors(module.to(device)).items():
        if tensor is not before[name]:
            vars(tensor).update(vars(before[name]))
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, moved.setdefault(id(before[name]), tensor))
    return module


def with_tensors(module: torch.nn.Module, tensors: Mapping[str, Any], prefix: str = "") -> torch.nn.Module:
    """A copy of the module and its children that holds `tensors`, and shares all else."""
    twin = object.__new__(getattr(type(module), "plain_class", type(module)))
    vars(twin).update(vars(module))
    vars(twin).pop(TARGETS_OWN, None)
    for kind in ("_parameters", "_buffers"):
        vars(twin)[kind] = {name: tensors.get(prefix + name, own) for name, own in vars(module)[kind].items()}
    vars(twin)["_modules"] = {
        name: child if child is None else with_tensors(child, tensors, f"{prefix}{name}.")
        for name, child in module._modules.items()
    }
    vars(twin)["_non_persistent_buffers_set"] = copy.copy(module._non_persistent_buffers_set)
    return twin


def holding(module: torch.nn.Module, state: Mapping[str, Any]) -> torch.nn.Module:
    """`with_tensors`, for a state that may have attributes besides parameters and buffers."""
    twin = with_tensors(module, state)
    tensors = named_tensors(module)
    for name, value in state.items():
        if name not in tensors:
            set_attribute(twin, name, value)
    return twin


def call_first(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@dataclass(frozen=True)
class WithModules:
    """Marks the function of a step with a `ModuleState` among its arguments, which only torch can run."""

    function: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)
