"""What a call returned, as tensors under the keys by which the two sides are compared."""

from typing import Any

import numpy as np
import torch

from autotest._program.steps import Var
from autotest._program.tree import leaves

SCALAR = "number"  # starts the key of a Python number among a step's results
RESULT = "result"  # starts the key of a returned tensor that has no variable of its own


def is_number(leaf: Any) -> bool:
    """Or an array of them; anything that fits a tensor."""
    if isinstance(leaf, np.generic | np.ndarray):
        return leaf.dtype.kind in "biufc"
    return isinstance(leaf, float | complex) or (isinstance(leaf, int) and abs(leaf) < 2**63)


def tensors_within(thing: Any, path: str) -> dict[str, torch.Tensor]:
    """The tensors among the attributes of a result that is no container, by key."""
    attributes = {} if callable(thing) else getattr(thing, "__dict__", {})
    found = (each for name, held in attributes.items() for each in leaves(held, f"{RESULT}{path}.{name}"))
    return {key: leaf for key, leaf in found if isinstance(leaf, torch.Tensor)}


def as_tensor(number: Any) -> torch.Tensor:
    """A Python or NumPy result, in a dtype that loses nothing."""
    dtype = {float: torch.float64, complex: torch.complex128}.get(type(number))
    return torch.tensor(number.copy() if isinstance(number, np.ndarray) else number, dtype=dtype)


def results_by_key(result: Any, tensors: dict[Var, torch.Tensor]) -> dict[str, torch.Tensor]:
    found = {var.key: tensor.detach() for var, tensor in tensors.items()}
    for path, leaf in leaves(result):
        if isinstance(leaf, torch.Tensor):
            found[RESULT + path] = leaf.detach()
        elif is_number(leaf):
            found[SCALAR + path] = as_tensor(leaf)
        else:
            found |= {key: each.detach() for key, each in tensors_within(leaf, path).items()}
    return found
