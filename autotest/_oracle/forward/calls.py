"""Judge the results of one forward call."""

import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

import torch

from autotest._core.objects.tree import leaves
from autotest._oracle.evidence.kinds import RejectedResult, WrongFactors, WrongTensor, evidence_of_malformed
from autotest._oracle.evidence.problems import Problem, show, wrong_elements
from autotest._oracle.gathered import GatheredCase
from autotest._oracle.rounding.discontinuities import other_readings
from autotest._oracle.rounding.formulas import accept_own_formula, has_own_formula, with_own_formula
from autotest._oracle.rules import rule_arguments, rule_for
from autotest._oracle.rules.wrappers import decompositions_in
from autotest._oracle.tensors.assembly import Malformed, Whole
from autotest._oracle.tensors.closeness import coarsest, identical
from autotest._oracle.tensors.difference import Difference, Tensors, attempt
from autotest._oracle.tensors.results import (
    SCALAR,
    THE_RESULT,
    as_returned,
    is_number_key,
    label,
    results_by_key,
)
from autotest._program.edges import Key
from autotest._program.replay import filled, is_inexact, overwrite, run_call
from autotest._program.steps import Call, Var, variables


def _inputs(case: GatheredCase, step: Call) -> dict[Hashable, Whole]:
    """A hidden leaf, as in `x.grad = g`, has no value of its own."""
    usable = (var for var in (*step.reads, *step.memory) if var not in case.unusable)
    return {var: case.latest[var.key] for var in usable if var.key in case.latest}


def _own_results(case: GatheredCase, step: Call) -> dict[Key, torch.Tensor]:
    values = {var: whole.value for var, whole in _inputs(case, step).items()}
    return attempt(functools.partial(_rerun_step, step), values)


def reference_rejects(case: GatheredCase, index: int) -> bool:
    """Whether the reference raises on the target's own inputs."""
    step = case.program[index]
    if not isinstance(step, Call) or step.gradients is not None or step.must_raise:
        return False
    return step.op.repeatable and not _own_results(case, step)


def examine_call(case: GatheredCase, index: int, step: Call) -> Problem | None:
    problem = _examine(case, index, step)
    if problem and step.with_numpy and problem.kind == "value" and (problem.diff or step.op.compare):
        problem.message += "\nthe reference is NumPy"
        # torch may have the same fault as the target, so a script has to carry NumPy's numbers.
        numbers, evidence = case.trace.expected[index], problem.evidence
        if isinstance(evidence, WrongTensor):
            problem.evidence = replace(evidence, numpy=numbers.get(evidence.key or ""))
        else:
            problem.evidence = RejectedResult(numbers)
    return problem


def _examine(case: GatheredCase, index: int, step: Call) -> Problem | None:
    inputs = _inputs(case, step)
    unusable = {var.key for var in case.unusable}
    diffs: dict[Key, Difference] = {}
    for key in case.keys(index):
        if key not in unusable:
            try:
                diffs[key] = _difference(case, index, step, key)
            except Malformed as malformed:
                message = f"{_label(step, key)}: {malformed}"
                kind, evidence = _kind(step, key, malformed.kind), evidence_of_malformed(malformed.kind, key)
                return Problem(kind, malformed.ranks, message, evidence=evidence, label=_label(step, key))
    rule = rule_for(step.op.name)
    returned = [key for key in diffs if _label(step, key).startswith(THE_RESULT)]
    differing = [key for key in returned if diffs[key].wrong.any()]
    if compare := step.op.compare or (differing and rule.compare):
        if failure := _compare(case, index, step, compare, inputs):
            ranks = {rank for key in differing for rank in diffs[key].actual.holders(diffs[key].wrong)}
            return Problem("value", sorted(ranks) or case.ranks(index), failure, evidence=RejectedResult())
        diffs = {key: diff for key, diff in diffs.items() if key not in returned}
    elif differing and (problem := _judge_factors(case, index, step, inputs, diffs)):
        return problem
    numbers = {key: _numbers(case, index, key, diffs.pop(key)) for key in list(diffs) if is_number_key(key)}
    chosen = diffs.get(step.outcome.key) if rule.nearest and isinstance(step.outcome, Var) else None
    run = functools.partial(_rerun_step, step, chosen=chosen.actual.value if chosen else None)
    for key, by_rank in numbers.items():
        for diff in by_rank.values():
            if diff.wrong.any():
                case.explain_by_rounding(run, inputs, {key: diff}, [step], index)
        if wrong := {rank: diff for rank, diff in by_rank.items() if diff.wrong.any()}:
            return _wrong_numbers(_label(step, key), key, wrong)
    diffs = {key: diff for key, diff in diffs.items() if diff.wrong.any()}
    if diffs and step.draw is None:
        case.explain_by_rounding(run, inputs, diffs, [step], index)
        if case.on_one_rank and has_own_formula(step):
            formula = functools.partial(_rerun_step, with_own_formula(step, case.on_one_rank))
            accept_own_formula(run, formula, inputs, diffs)
    for key, diff in diffs.items():
        if diff.wrong.any():
            return wrong_elements(
                _kind(step, key, "random" if rule.support and step.draw is not None else "value"),
                _label(step, key),
                key,
                diff,
            )
    return None


def _judge_factors(
    case: GatheredCase,
    index: int,
    step: Call,
    inputs: Mapping[Hashable, Whole],
    diffs: dict[Key, Difference],
) -> Problem | None:
    """Take out of `diffs` the results that come straight from a decomposition, and are right by its rule."""
    if not (step.op.custom and step.op.repeatable and step.draw is None):
        return None
    for inner in decompositions_in(step, {var: inputs[var].value for var in step.reads}):
        factors = [var for _, var in inner.returned.values()]
        if all(var.key in diffs for var in factors):
            case.open_results.add(index)
            if inner.is_degenerate:
                case.open_gradients.add(index)
            if failure := inner.failure({var: diffs.pop(var.key).actual.value for var in factors}):
                return Problem("value", case.ranks(index), failure, evidence=WrongFactors(inner))
    return None


def _difference(case: GatheredCase, index: int, step: Call, key: Key) -> Difference:
    expected = case.trace.expected[index].get(key)
    if expected is None:  # only the target changed it
        expected = case.latest[key].value
    declared = {piece.shape for piece in case.pieces(index, key).values()}
    if declared != {expected.shape} and step.op.repeatable and step.draw is None:
        # A shape may depend on values that were rounded differently, as that of `nonzero` does.
        own = _own_results(case, step).get(key)
        expected = own if own is not None and declared == {own.shape} else expected
    whole = case.enter(index, key, expected)
    precision = coarsest(whole.value.dtype, expected.dtype)
    if is_number_key(key) and is_inexact(precision):
        precision = coarsest(precision, *(case.latest[var.key].value.dtype for var in step.reads))
    diff = Difference(whole, expected, precision, case.strictness)
    for var, mask in step.undefined.items():
        if var.key == key and mask.shape == diff.wrong.shape:
            diff.wrong &= ~mask
    return diff


def _numbers(case: GatheredCase, index: int, key: Key, first: Difference) -> dict[int, Difference]:
    """A Python number is whatever each rank got, so each is a result of its own."""
    return {
        rank: Difference(
            replace(first.actual, value=piece.local), first.expected, first.precision, case.strictness
        )
        for rank, piece in case.pieces(index, key).items()
    }


def _wrong_numbers(label: str, key: Key, wrong: dict[int, Difference]) -> Problem:
    first = next(iter(wrong.values()))
    problem = wrong_elements("value", label, key, first)
    problem.ranks = list(wrong)
    if not first.expected.ndim:
        got = ", ".join(f"{show(diff.actual.value)} on rank {rank}" for rank, diff in wrong.items())
        problem.message = f"{label}, a Python number: expected {show(first.expected)}, actual {got}"
    return problem


def _compare(
    case: GatheredCase, index: int, step: Call, compare: Callable[..., Any], inputs: Mapping[Hashable, Whole]
) -> str | None:
    """Why `compare` accepts the result for no reading of the inputs, or None if it does for one."""
    results = case.latest | case.after[index]
    numbers = {
        str(key).removeprefix(SCALAR): whole.value
        for key, whole in case.after[index].items()
        if is_number_key(key)
    }
    tensors = {var: results[var.key].value.clone() for var in variables(step.result)}
    actual = as_returned(step, tensors, numbers)
    failure = None
    for reading in ({var: whole.value for var, whole in inputs.items()}, *other_readings(inputs)):
        args, kwargs = filled((step.args, step.kwargs), {var: reading[var].clone() for var in step.reads})
        try:
            expected = run_call(step, {var: reading[var].clone() for var in step.reads})
            if not step.op.compare:
                if _same_results(actual, expected):
                    return None
                args, kwargs = rule_arguments(step, {var: reading[var] for var in step.reads})
            answer = compare(actual, expected, *args, **kwargs)
            if answer is None or answer:
                return None
            raise AssertionError(f"it returned {answer}")
        except Exception as error:
            named = "" if isinstance(error, AssertionError) else f"{type(error).__name__}: "
            failure = failure or f"{'compare failed: ' if step.op.compare else ''}{named}{error}"
    return failure


def _same_results(actual: Any, expected: Any) -> bool:
    """The reference's own answer needs no rule, even for inputs on which it breaks down."""
    pairs = zip(leaves(actual), leaves(expected), strict=True)
    return all(identical(got, due) for (_, got), (_, due) in pairs if isinstance(due, torch.Tensor))


def _kind(step: Call, key: Key, otherwise: str) -> str:
    gradients = (*step.code.left_gradients.values(), *step.code.given_gradients.values())
    return "gradient" if any(var.key == key for var in gradients) else otherwise


def _label(step: Call, key: Key) -> str:
    if _kind(step, key, ""):
        return "a gradient that the call left in `.grad`"
    return label(step, str(key))


def _rerun_step(step: Call, inputs: Tensors, chosen: torch.Tensor | None = None) -> dict[Key, torch.Tensor]:
    """Run one step on copies of `inputs` that share memory as the originals did.

    Of several right results, it gives the one nearest to `chosen`, the target's.
    """
    tensors: dict[Var, torch.Tensor] = {}
    blocks: dict[int, torch.Tensor] = {}
    for var in (*step.memory, *step.reads):
        if (span := step.memory.get(var)) is None:
            tensors[var] = inputs[var].clone()
        elif var in inputs:
            block = blocks.setdefault(span.block, inputs[var].new_zeros(span.length))
            tensors[var] = block.as_strided(span.shape, span.stride, span.offset)
            overwrite(tensors[var], inputs[var])
    for var, leaf in step.code.leaves.items():
        if var not in step.memory:
            source = tensors[leaf or var] = tensors[var].requires_grad_()
            tensors[var] = source if leaf == var else source.clone()
    produced: dict[str, Any] = {}
    result = run_call(step, tensors, produced)
    if chosen is not None and (nearest := rule_for(step.op.name).nearest):
        args, kwargs = rule_arguments(step, {var: inputs[var] for var in step.reads})
        own = tensors[step.outcome]
        overwrite(own, nearest(chosen, own.detach(), *args, **kwargs))
    return results_by_key(result, tensors, produced)
