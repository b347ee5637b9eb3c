"""Other right answers of a step that is discontinuous after a rounding, as `ceil` or `argmax` of a sum is.

No allowance covers a discontinuity. So the reference runs on other values that its operands stand for,
and the target may match any of the results.
"""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from autotest._oracle.tensors.assembly import Whole
from autotest._oracle.tensors.closeness import epsilon, in_blocks
from autotest._oracle.tensors.difference import Results, Run, Tensors, attempt

_ADDING = frozenset(("sum", "nansum", "mean", "cumsum", "dot", "mv", "mm", "bmm", "addmm", "baddbmm"))
_MIXES = 32


def nudged_answers(run: Run, inputs: Mapping[Hashable, Whole]) -> Iterator[Results]:
    """The results of the user's code with its operands or its sums nudged, as its roundings are unseen."""
    values, other_orders = {key: whole.value for key, whole in inputs.items()}, _OtherOrders()
    generator = torch.Generator().manual_seed(0)
    for trial in range(_MIXES):
        yield attempt(run, {key: _nudged(value, generator) for key, value in values.items()})
        if trial % 2 == 0:
            with other_orders:
                results = attempt(run, values)
            yield results


def other_readings(inputs: Mapping[Hashable, Whole]) -> Iterator[Tensors]:
    """A pending sum stands for every value that its terms can round to, element by element."""
    unsure = {key for key, whole in inputs.items() if len(whole.roundings) > 1}
    generator = torch.Generator().manual_seed(0)

    def mixed(*options: torch.Tensor) -> torch.Tensor:
        picks = torch.randint(len(options), (1, *options[0].shape), generator=generator)
        return torch.stack(options).gather(0, picks)[0]

    for _ in range(_MIXES if unsure else 0):
        yield {
            key: in_blocks(mixed, *whole.roundings) if key in unsure else whole.value
            for key, whole in inputs.items()
        }


def has_few_digits(tensor: torch.Tensor) -> torch.Tensor:
    """Which elements are like 0, 3 or 0.25, and so are no result of rounding."""
    return in_blocks(lambda block: torch.frexp(block.double()).mantissa.mul(2**5).frac() == 0, tensor)


def _nudge(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    def moved(block: torch.Tensor) -> torch.Tensor:
        steps = torch.randint(-2, 3, block.shape, generator=generator)
        return (block.double() * (1 + epsilon(block.dtype) * steps.double())).to(block.dtype)

    return in_blocks(moved, tensor)


def _nudged(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    if not tensor.is_floating_point() or tensor.itemsize == 1:
        return tensor
    return torch.where(has_few_digits(tensor), tensor, _nudge(tensor, generator))


class _OtherOrders(TorchDispatchMode):
    """Nudges each sum, unless its terms are so simple that any order gives the same."""

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ in _ADDING and result.is_floating_point():
            terms = [
                argument
                for argument in args
                if isinstance(argument, torch.Tensor) and argument.is_floating_point()
            ]
            if not all(has_few_digits(term).all() for term in terms):
                result.copy_(_nudge(result, self._generator))
        return result
