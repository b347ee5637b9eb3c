"""A module that is passed to the user's code, or called as one step, and the attributes that it keeps."""

import torch

from autotest._core.objects.modules import (
    ABSENT,
    SHARED,
    TARGETS_OWN,
    ModuleState,
    named_tensors,
    own_attributes,
    plain_attributes,
    set_attribute,
    with_tensors,
)
from autotest._core.objects.nests import LOOK_INSIDE, Copier, Survey
from autotest._core.objects.parts import ATOMS
from autotest._proxy.tensors.tensor import DualTensor


def all_attributes(module: torch.nn.Module) -> dict[str, object]:
    """The attributes of the module and its children that are not torch's, by full name."""
    return {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, part in module.named_modules(remove_duplicate=False)
        for name, value in own_attributes(part).items()
    }


def module_state(module: torch.nn.Module) -> ModuleState:
    """The module as it is now, for one step."""
    state, ours = ModuleState(named_tensors(module)), all_attributes(module)
    twin, origins = vars(module).get("_twin") or (module, None)
    state.modules = {"reference": with_tensors(module, {}), "target": with_tensors(twin, {})}
    own = vars(module).get(TARGETS_OWN, {})
    modes = {name: value for name, value in ours.items() if name.rpartition(".")[2] == "training"}
    for part in state.modules["target"].modules():
        part.training = module.training
    for name, value in (modes | own).items():
        set_attribute(state.modules["target"], name, ours.get(name, ABSENT) if value is SHARED else value)
    for name, value in ours.items():
        if type(value) not in ATOMS and _has_dual_tensors(value):
            state[name] = value
            for side in state.modules.values():
                set_attribute(side, name, ABSENT)
    snapshot = Copier(lambda _: LOOK_INSIDE)  # the body, or a later step, may change a list in place
    for part in (part for side in state.modules.values() for part in side.modules()):
        vars(part).update(snapshot(own_attributes(part)))
    if origins and origins["attributes"] == plain_attributes(module) and not own:
        state.origins = origins["classes"]
    return state


def _has_dual_tensors(node: object) -> bool:
    return any(isinstance(leaf, DualTensor) for leaf in Survey({"": node}, closures=False).leaves.values())
