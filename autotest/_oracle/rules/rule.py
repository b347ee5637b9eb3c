"""What a rule can say about an op. Each function gets the call's arguments last, as whole, plain tensors."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from autotest._catalog.overloads import parameters_of
from autotest._program.replay import filled
from autotest._program.steps import Call, Var


@dataclass(frozen=True)
class Support:
    """The values that each element of a random result may take."""

    low: Any = -math.inf
    high: Any = math.inf
    whole: bool = False
    only: tuple[torch.Tensor, ...] = ()


@dataclass(frozen=True)
class Rule:
    """The checks for an op that has more than one right answer. Any of them may be left out."""

    # (actual, expected, ...): like `dual(compare=...)`, for results that differ.
    compare: Callable[..., None] | None = None
    # (actual, expected, ...): the right result nearest to the target's, to be compared as usual.
    nearest: Callable[..., torch.Tensor] | None = None
    # (actual, expected, source, result, ...): the same for the gradient of the argument `source`.
    gradient: Callable[..., torch.Tensor] | None = None
    # (actual, expected): the reference's result in the target's order, where no indices tell it.
    reorder: Callable[..., torch.Tensor] | None = None
    phased: tuple[int, ...] = ()  # the results that are open up to signs or phases

    support: Callable[..., Support] | None = None  # of each element of the first result
    joint: Callable[..., None] | None = None  # (result, ...): asserts on one whole draw
    statistics: bool = True  # False where the distribution depends on open choices too
    masks: bool = False  # multiplies its input by a random mask, which backward must use too
    slope: Callable[..., torch.Tensor] | None = None  # (result, ...): the derivative that a draw shows
    plain_gradient: Callable[..., bool] | None = None  # whether the results tell all that backward needs

    uninitialised: bool = False  # only the metadata means anything
    # (result, ...): for each result, a mask of the elements that mean nothing, or None.
    undefined: Callable[..., list[torch.Tensor | None]] | None = None
    aliases: bool = False  # those elements are other tensors' memory, and must stay as they are


def without_out(function: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    outs = {"out", *(each.name for each in parameters_of(function) if each.is_out)}
    return {name: each for name, each in kwargs.items() if name not in outs}


def rule_arguments(step: Call, tensors: Mapping[Var, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The call's arguments in the one spelling that rules know: the input first, and no `out`."""
    args, kwargs = filled((step.args, step.kwargs), tensors)
    if isinstance(bound := step.op.reference, functools.partial):
        args, kwargs = (*bound.args, *args), bound.keywords | kwargs
    spellings = {"axis": "dim", "keepdims": "keepdim"}
    kwargs = {
        spellings.get(name, name): each for name, each in without_out(step.op.reference, kwargs).items()
    }
    for name in ("input", "self", "A", "tensor", "logits", "x", "a"):
        if not args and name in kwargs:
            args = (kwargs.pop(name),)
    return args, kwargs
