"""Cases whose large or tiny values the tool chose, and which may leave the range of the reference itself.

None of this applies to values that the test has asked for.
"""

import math
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from autotest._core.objects.tree import leaves_of_type
from autotest._oracle.tensors.assembly import Whole
from autotest._oracle.tensors.difference import Difference, Run, Tensors, attempt, still_open
from autotest._program.edges import Key
from autotest._program.replay import is_inexact


def accept_out_of_range(diffs: dict[Key, Difference]) -> None:
    """Clear the elements for which the reference has no answer, and those that are finite on neither side."""
    for diff in diffs.values():
        diff.wrong &= ~diff.expected.isnan() & (diff.expected.isfinite() | diff.actual.value.isfinite())


def accept_shared_overflow(run: Run, inputs: Mapping[Hashable, Whole], diffs: dict[Key, Difference]) -> None:
    """Clear NaN and infinities that depend on an overflow in the reference, if only on one term."""
    for operands in _readings(inputs):
        if not any((diff.wrong & ~diff.actual.value.isfinite()).any() for diff in diffs.values()):
            return
        with _OverflowsAsNan():
            results = attempt(run, operands)
        for key, diff in diffs.items():
            if key in results and results[key].shape == diff.wrong.shape:
                diff.wrong &= diff.actual.value.isfinite() | results[key].isfinite()


def _readings(inputs: Mapping[Hashable, Whole]) -> Iterator[Tensors]:
    """The operands as they are, and then with each term of a pending sum in the place of that sum."""
    values = {key: whole.value for key, whole in inputs.items()}
    yield values
    for key, whole in inputs.items():
        for term in whole.terms:
            yield values | {key: term}


def _with_infinities(node: Any) -> list[torch.Tensor]:
    dense = (leaf for leaf in leaves_of_type(torch.Tensor, node) if leaf.layout is torch.strided)
    return [
        tensor
        for tensor in dense
        if is_inexact(tensor.dtype) and tensor.itemsize > 1 and tensor.isinf().any()
    ]


class _OverflowsAsNan(TorchDispatchMode):
    """Turns each new infinity into NaN, which reaches all that depends on it. That of a mask is not new."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs
        is_passed_on = _with_infinities(given) or any(map(math.isinf, leaves_of_type(float, given)))
        result = func(*args, **(kwargs or {}))
        for tensor in () if is_passed_on or func.is_view else _with_infinities(result):
            tensor.masked_fill_(tensor.isinf(), math.nan)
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
