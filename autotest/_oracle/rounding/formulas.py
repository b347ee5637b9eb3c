"""The user's target may compute the same function by a formula that cancels, as `1 + erf(x)` does below -4.

No run of the reference shows that. So the target's own code runs here on whole tensors: in float64 to see
that its formula is the reference's, and in its own dtypes to see what rounding makes of it.
"""

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from autotest._core.objects.modules import ModuleState, WithModules
from autotest._oracle.rounding.allowance import StepReference, Unrepeatable, rule_out_rounding
from autotest._oracle.rounding.precision import Widening
from autotest._oracle.tensors.assembly import Whole
from autotest._oracle.tensors.closeness import (
    coarsest,
    distance,
    epsilon,
    in_blocks,
    margin,
    plain_allowance,
    size_of,
)
from autotest._oracle.tensors.difference import Difference, Results, Run, Tensors, attempt, still_open
from autotest._program.edges import Key
from autotest._program.replay import is_inexact, widened
from autotest._program.steps import Call, Step

# Makes the target's code a function of whole, plain tensors, which needs no other rank.
OnOneRank = Callable[[Callable[..., Any]], Callable[..., Any]]
_SAME_FORMULA = 2**-10  # of the target's error, which is the most that may be left of it in float64


def has_own_formula(step: Step) -> bool:
    if not isinstance(step, Call) or step.counterpart or step.draw:
        return False
    op = step.op
    return op.custom and op.repeatable and (op.target != op.reference or isinstance(op.target, WithModules))


def with_own_formula(step: Any, on_one_rank: OnOneRank) -> Any:
    """The step with the target's code in place of the reference's."""
    if not has_own_formula(step):
        return step
    op = replace(step.op, reference=on_one_rank(step.op.target))
    return step.amended(op=op, args=tuple(map(_with_targets_module, step.args)), with_numpy=None)


def _with_targets_module(argument: Any) -> Any:
    if not isinstance(argument, ModuleState):
        return argument
    state = ModuleState(argument)
    state.modules = {"reference": argument.modules["target"]}
    return state


def accept_own_formula(
    reference: Run, formula: Run, inputs: Mapping[Hashable, Whole], diffs: dict[Key, Difference]
) -> None:
    """Clear the elements that are off only because the target's formula, which is right, rounds so."""
    floats = [whole.value for whole in inputs.values() if is_inexact(whole.value.dtype)]
    diffs = {key: diff for key, diff in still_open(diffs).items() if _is_slight(diff, floats)}
    if not diffs:
        return
    precision = coarsest(*(diff.precision for diff in diffs.values()))
    operands = {key: widened(whole.value) for key, whole in inputs.items()}
    with Widening():
        due = attempt(reference, operands)
    precise = attempt(alone(formula, precision), operands)
    if not (
        diffs := {key: diff for key, diff in diffs.items() if _is_right(diff, precise.get(key), due.get(key))}
    ):
        return
    again = {key: replace(diff, measured=None) for key, diff in diffs.items()}
    for key, diff in again.items():
        diff.wrong = diffs[key].wrong.clone()
    with suppress(Unrepeatable):
        rule_out_rounding(StepReference(alone(formula)), inputs, again)
    for key, diff in diffs.items():
        diff.spread = max(diff.spread, _largest_gap(diff, diff.wrong & ~again[key].wrong))
        diff.wrong &= again[key].wrong


def _largest_gap(diff: Difference, among: torch.Tensor) -> float:
    return in_blocks(distance, diff.actual.value, diff.expected).masked_fill(~among, 0).max().item()


def _is_slight(diff: Difference, operands: list[torch.Tensor]) -> bool:
    """A formula may lose the digits of a small result, but not those of the step's largest numbers.

    So `log(1 + x)` is no `log1p` for tiny operands, and the mean of squares gives no variance far from zero.
    """
    if diff.strictness.given or not is_inexact(diff.precision):
        return False
    sizes = (
        in_blocks(size_of, tensor).max().item() for tensor in (diff.expected, *operands) if tensor.numel()
    )
    return _largest_gap(diff, diff.wrong) <= margin(diff.precision) * max(sizes)


def _is_right(diff: Difference, precise: torch.Tensor | None, due: torch.Tensor | None) -> bool:
    """Whether the two formulas agree in float64, wherever the target is off."""
    if precise is None or due is None or not precise.shape == due.shape == diff.wrong.shape:
        return False
    allowed = plain_allowance(due, diff.precision, diff.strictness)
    allowed += distance(diff.actual.value, due) * _SAME_FORMULA
    allowed += torch.finfo(torch.float64).eps * _largest_gap(diff, diff.wrong) / epsilon(diff.precision)
    return not (diff.wrong & (distance(precise, due) > allowed)).any()


def alone(formula: Run, widened_from: torch.dtype | None = None) -> Run:
    """The same run, safe to make while the other ranks wait."""

    def run(operands: Tensors) -> Results:
        with _Alone(widened_from):
            return formula(operands)

    return run


class _Alone(TorchDispatchMode):
    """Refuses collectives, for which the other ranks are not here.

    With a dtype, casts that are at least as precise go to float64. A coarser one stays, as it is a fault.
    """

    def __init__(self, widened_from: torch.dtype | None) -> None:
        super().__init__()
        self._widened_from = widened_from

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError(f"{func} needs the other ranks")
        kwargs = dict(kwargs or {})
        dtype = kwargs.get("dtype")
        if (
            self._widened_from
            and dtype
            and dtype.is_floating_point
            and epsilon(dtype) <= epsilon(self._widened_from)
        ):
            kwargs["dtype"] = torch.float64
        return func(*args, **kwargs)
