"""The user's function may return the factors of a decomposition, which keep their rule inside it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from autotest._catalog.names import op_name
from autotest._core.objects.tree import leaves
from autotest._oracle.rules import Rule, rule_for
from autotest._oracle.rules.residuals import crowded
from autotest._oracle.tensors.difference import attempt
from autotest._program.replay import run_call
from autotest._program.steps import Call, Var


@dataclass
class Inner:
    """A decomposition that the reference made within one step."""

    rule: Rule
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    factors: tuple[torch.Tensor, ...]
    returned: dict[int, tuple[str, Var]]  # by factor, its path in the step's result and its variable

    @property
    def is_degenerate(self) -> bool:
        """Whether it has repeated eigenvalues or singular values, and so no single gradient."""
        spectra = (each for number, each in enumerate(self.factors) if number not in self.rule.phased)
        return any(each.numel() and crowded(each, each.dtype).any() for each in spectra)

    def failure(self, values: Mapping[Var, torch.Tensor]) -> str | None:
        """Why the target's `values` are no right factors, together with those that were not returned."""
        assert self.rule.compare
        actual = list(self.factors)
        for number, (_, var) in self.returned.items():
            actual[number] = values[var]
        try:
            self.rule.compare(actual, self.factors, *self.args, **self.kwargs)
        except AssertionError as error:
            return str(error)
        return None


class _DecompositionMode(TorchFunctionMode):
    """Notes each decomposition that the reference makes while this mode is on."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[Inner, Any]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, rule = func(*args, **(kwargs or {})), rule_for(op_name(func))
        if rule.phased and rule.compare and args and "out" not in (kwargs or {}):
            factors = tuple(each.detach().clone() for each in result)
            given = (args[0].detach().clone(), *args[1:])
            self.seen.append((Inner(rule, given, kwargs or {}, factors, {}), result))
        return result


def decompositions_in(step: Call, inputs: Mapping[Var, torch.Tensor]) -> list[Inner]:
    """The decompositions whose vectors the step returns untouched, so that their rule can judge them.

    One open factor says nothing without the other, as U without V.
    """
    watch = _DecompositionMode()

    def run(_: Any) -> dict[Any, torch.Tensor]:
        tensors = {var: each.clone() for var, each in inputs.items()}
        found: dict[str, Any] = {}
        with watch:
            run_call(step, tensors, found)
        return found

    produced = attempt(run, {})
    for inner, result in watch.seen:
        inner.returned = {
            number: (path, var)
            for number, factor in enumerate(result)
            for path, var in leaves(step.result)
            if produced.get(path) is factor and inner.factors[number].equal(result[number])
        }
    return [inner for inner, _ in watch.seen if inner.returned.keys() >= set(inner.rule.phased)]
