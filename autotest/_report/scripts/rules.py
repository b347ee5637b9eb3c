"""The lines by which a script accepts every right answer of an op that has a rule."""

import functools
from collections.abc import Mapping

import torch

from autotest._catalog.overloads import parameters_of
from autotest._core.objects.tree import leaves
from autotest._oracle.rules import rule_arguments, rule_for
from autotest._oracle.rules.wrappers import Inner
from autotest._program.edges import Key
from autotest._program.steps import Call, Method, Var, variables
from autotest._report.scripts.source import Source, tensor_source


def arguments(source: Source, step: Call) -> str:
    args, kwargs = rule_arguments(step, {var: var for var in step.reads})
    return f"{source.value(list(args))}, {source.value(kwargs)}"


def compare_ending(source: Source, step: Call) -> list[str]:
    """Lines that apply the op's rule. As in the oracle, the reference gets the sharded run's own inputs."""
    function = step.op.reference
    function = function.func if isinstance(function, functools.partial) else function
    name = f"torch.Tensor.{function.name}" if isinstance(function, Method) else source.value(function)
    if any(parameter.is_out for parameter in parameters_of(function)):  # the rule's arguments have no `out`
        name = name.rpartition(".")[0]
    return [
        "actual, args, kwargs = gather_all(program(sharded=True))",
        f"expected = {name}(*args, **kwargs)",
        f"{source.value(rule_for(step.op.name).compare)}(actual, expected, *args, **kwargs)",
    ]


def inner_ending(source: Source, inner: Inner) -> list[str]:
    """Lines that check a decomposition inside the user's function, whose matrix the script cannot reach."""
    expected = [tensor_source(factor) for factor in inner.factors]
    actual = [
        f"actual{inner.returned[number][0]}" if number in inner.returned else f"expected[{number}]"
        for number in range(len(expected))
    ]
    rest = source.arguments(inner.args[1:], inner.kwargs)
    return [
        f"matrix = {tensor_source(inner.args[0])}  # that the reference decomposed",
        f"expected = [{', '.join(expected)}]",
        "actual = gather_all(program(sharded=True))",
        f"{source.value(inner.rule.compare)}([{', '.join(actual)}], expected, matrix{rest and ', '}{rest})",
    ]


def numpy_results(step: Call, numbers: Mapping[Key, torch.Tensor]) -> list[str]:
    """Lines that put NumPy's `numbers` into the tensors that the plain run returned."""
    return [
        f"expected{path}.data = {tensor_source(numbers[var.key])}  # what NumPy gave"
        for path, var in leaves(step.result)
        if isinstance(var, Var) and var.key in numbers
    ]


def following(source: Source, step: Call, failing: bool, backward: bool, is_open: bool) -> list[str]:
    """What goes after a call, so that the plain run makes the choices that the sharded run made.

    `is_open` says that the call has several right results, although its op has no rule.
    """
    rule, results, lines = rule_for(step.op.name), variables(step.outcome), []
    args, kwargs = rule_arguments(step, {var: var for var in step.reads})
    is_open = is_open or bool(rule.compare or rule.nearest or step.op.compare)
    for var in results:
        nearest = None
        if var in step.undefined:
            nearest = (
                f", lambda actual, expected: actual.where({tensor_source(step.undefined[var])}, expected)"
            )
        elif rule.nearest and failing:
            given = source.arguments(args, kwargs)
            nearest = f", lambda actual, expected: {source.value(rule.nearest)}(actual, expected, {given})"
        elif rule.uninitialised or (is_open and not failing):
            nearest = ""
        if rule.reorder and not failing:
            reordered = f"{source.value(rule.reorder)}(seen[{var.key!r}], {var.key})"
            lines.append(f"{var.key} = {var.key} if sharded else {reordered}")
        if nearest is not None:
            lines.append(f"follow(sharded, seen, {var.key!r}, {var.key}{nearest})")
    if rule.gradient and backward and step.differentiable:
        for var in dict.fromkeys(var for var in step.reads if var not in step.changed):
            given = source.arguments((var, _plain(step.outcome), *args), kwargs)
            nearest = f"lambda actual, expected: {source.value(rule.gradient)}(actual, expected, {given})"
            lines.append(
                f"follow_gradient(sharded, seen, {f'{var.key} to {results[0].key}'!r}, {var.key}, {nearest})"
            )
    return lines


def _plain(result: object) -> object:
    """torch's named results cannot be built by name."""
    return tuple(result) if isinstance(result, tuple) else result
