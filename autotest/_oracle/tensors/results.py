"""What a call returned, as tensors under the keys by which the two sides are compared."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from autotest._core.objects.nests import Survey, with_atoms
from autotest._core.objects.tree import Box, leaves, with_leaves
from autotest._program.edges import Key
from autotest._program.replay import filled
from autotest._program.steps import Call, Var

SCALAR = "number"  # starts the key of a Python number among a step's results
RESULT = "result"  # starts the key of a returned tensor that has no variable of its own
THE_RESULT = "the result"


def is_number_key(key: Key | None) -> bool:
    return isinstance(key, str) and key.startswith(SCALAR)


def is_number(leaf: Any) -> bool:
    """Whether it is a number or an array of numbers, and so fits into a tensor."""
    if isinstance(leaf, np.generic | np.ndarray):
        return leaf.dtype.kind in "biufc"
    return isinstance(leaf, float | complex) or (isinstance(leaf, int) and abs(leaf) < 2**63)


def as_tensor(number: Any) -> torch.Tensor:
    """A Python or NumPy result, in a dtype that loses nothing."""
    dtype = {float: torch.float64, complex: torch.complex128}.get(type(number))
    return torch.tensor(number.copy() if isinstance(number, np.ndarray) else number, dtype=dtype)


def results_by_key(
    result: Any, tensors: dict[Var, torch.Tensor], produced: Mapping[str, Any] | None = None
) -> dict[Key, torch.Tensor]:
    """`produced` is what `run_call` has noted, which includes the insides of objects and of arguments."""
    found: dict[Key, torch.Tensor] = {var.key: tensor.detach() for var, tensor in tensors.items()}
    for path, leaf in leaves(result) if produced is None else produced.items():
        if isinstance(leaf, torch.Tensor):
            found[RESULT + path] = leaf.detach()
        elif is_number(leaf):
            found[SCALAR + path] = as_tensor(leaf)
    return found


def place_name(path: str) -> str:
    """What a message calls a path. One into the arguments starts with a space; any other is the result's."""
    return f"{path[1:]} after the call" if path.startswith(" ") else THE_RESULT + path


def label(step: Call, key: str) -> str:
    """What a message calls the tensor or number that a step has under this key."""
    if key.startswith((SCALAR, RESULT)):
        return place_name(key.removeprefix(SCALAR).removeprefix(RESULT))
    for path, leaf in (*leaves(step.result), *leaves(step.args, " args"), *leaves(step.kwargs, " kwargs")):
        if isinstance(leaf, Var) and leaf.key == key:
            return place_name(path)
    places = step.code.places | {var.key: path for path, var in step.code.entries.items()}
    return place_name(places[key]) if key in places else "a tensor that shares memory with an argument"


def as_returned(step: Call, tensors: Mapping[Var, torch.Tensor], numbers: Mapping[str, torch.Tensor]) -> Any:
    """The step's result, holding these tensors and, by path, these numbers."""
    result = filled(step.result, tensors)
    if type(step.result) is not Box:
        own = (_like(leaf, numbers[path]) if path in numbers else leaf for path, leaf in leaves(result))
        return with_leaves(result, own)
    survey = Survey({"": result}, closures=False)
    for path, leaf in survey.leaves.items():
        if path in numbers and isinstance(leaf, np.ndarray) and leaf.shape == numbers[path].shape:
            leaf[...] = numbers[path].numpy()
    return with_atoms(survey, {path: each.tolist() for path, each in numbers.items() if not each.ndim})


def _like(leaf: Any, number: torch.Tensor) -> Any:
    return number.numpy() if isinstance(leaf, np.ndarray) else number.tolist()
