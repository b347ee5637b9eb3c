"""Cases whose large or tiny values the tool chose, and which may leave the range of the reference itself.

None of this applies to values that the test has asked for.
"""

import math
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from autotest._oracle.assembly import Whole
from autotest._oracle.difference import Difference, Run, Tensors, attempt, still_open
from autotest._program.edges import Key
from autotest._program.replay import is_inexact
from autotest._program.tree import leaves_of_type


def accept_out_of_range(diffs: dict[Key, Difference]) -> None:
    """Clear the elements for which the reference has no answer, and those that are finite on neither side."""
    for diff in diffs.values():
        diff.wrong &= ~diff.expected.isnan() & (diff.expected.isfinite() | diff.actual.value.isfinite())


def accept_shared_overflow(run: Run, inputs: Mapping[Hashable, Whole], diffs: dict[Key, Difference]) -> None:
    """Clear NaN and infinities if the reference overflows inside the step too, if only on one rank's term."""
    for operands in _readings(inputs):
        if not any((diff.wrong & ~diff.actual.value.isfinite()).any() for diff in diffs.values()):
            return
        with _Overflows() as overflows:
            attempt(run, operands)
        for diff in diffs.values() if overflows.seen else ():
            diff.wrong &= diff.actual.value.isfinite()


def _readings(inputs: Mapping[Hashable, Whole]) -> Iterator[Tensors]:
    """The operands as they are, and then with each term of a pending sum in the place of that sum."""
    values = {key: whole.value for key, whole in inputs.items()}
    yield values
    for key, whole in inputs.items():
        for term in whole.terms:
            yield values | {key: term}


def _has_infinity(node: Any) -> bool:
    tensors = (leaf for leaf in leaves_of_type(torch.Tensor, node) if leaf.layout is torch.strided)
    floats = (tensor for tensor in tensors if is_inexact(tensor.dtype) and tensor.itemsize > 1)
    return any(map(math.isinf, leaves_of_type(float, node))) or any(tensor.isinf().any() for tensor in floats)


class _Overflows(TorchDispatchMode):
    """Notices a kernel that makes an infinity. One that only passes it on, as from a mask, does not count."""

    seen = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_given = _has_infinity((args, kwargs))
        result = func(*args, **(kwargs or {}))
        self.seen |= not is_given and "empty" not in func.name() and _has_infinity(result)
        return result


def saturated_slopes(
    formula: Run, inputs: Mapping[Hashable, Whole], diffs: dict[Key, Difference]
) -> dict[Key, Difference]:
    """The gradients that are wrong only by a NaN where the slope has vanished, also on a single rank.

    Autograd multiplies zero by infinity there, as for `x / (1 + exp(-x))` far below zero.
    """

    def is_saturated(diff: Difference) -> bool:
        if not is_inexact(diff.expected.dtype):
            return False
        vanished = diff.expected.abs() < torch.finfo(diff.expected.dtype).tiny ** 0.5
        return bool((vanished & diff.actual.value.isnan())[diff.wrong].all())

    found = {key: diff for key, diff in still_open(diffs).items() if is_saturated(diff)}
    own = attempt(formula, {key: whole.value for key, whole in inputs.items()}) if found else {}
    return {key: diff for key, diff in found.items() if key in own and own[key].isnan()[diff.wrong].all()}
