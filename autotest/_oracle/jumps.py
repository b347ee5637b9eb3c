"""The user's code may add up and then take `ceil` or `argmax`, all within one step.

The sum is then out of sight, so the reference runs with its own sums moved by a rounding or two.
"""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from autotest._oracle.closeness import epsilon

_ADDING = frozenset(("sum", "nansum", "mean", "cumsum", "dot", "mv", "mm", "bmm", "addmm", "baddbmm"))


def has_few_digits(tensor: torch.Tensor) -> torch.Tensor:
    """Which elements are like 0, 3 or 0.25, and so are no result of rounding."""
    return torch.frexp(tensor.double()).mantissa.mul(2**5).frac() == 0


def nudge(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    steps = torch.randint(-2, 3, tensor.shape, generator=generator)
    return (tensor.double() * (1 + epsilon(tensor.dtype) * steps.double())).to(tensor.dtype)


class OtherOrders(TorchDispatchMode):
    """Nudges each sum, unless its terms are so simple that any order gives the same."""

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ in _ADDING and result.is_floating_point():
            terms = [each for each in args if isinstance(each, torch.Tensor) and each.is_floating_point()]
            if not all(has_few_digits(each).all() for each in terms):
                result.copy_(nudge(result, self._generator))
        return result
