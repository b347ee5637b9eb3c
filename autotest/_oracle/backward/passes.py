"""The reference's backward pass as a function of the target's own values and gradients."""

from collections.abc import Collection
from dataclasses import replace

import torch

from autotest._oracle.rules import rule_for
from autotest._oracle.tensors.difference import Results, Tensors
from autotest._oracle.tensors.results import results_by_key
from autotest._program.edges import Edge, Edges
from autotest._program.replay import modes_of, overwrite, run_call
from autotest._program.steps import Call, Place, Step, Var, variables


def rerun_pass(program: list[Step], steps: list[int], faulty: Collection[int], inputs: Tensors) -> Results:
    """Run `steps`, the last being the backward pass, and after each take over the target's values.

    `inputs` has those by step and variable, so `relu` and `max` go the way that they went on the target.
    It may also have, by edge, the gradient that the target handed over there. The pass then goes
    on with that one, and so each of its own gradients is the work of one step alone.
    """
    tensors: dict[Var, torch.Tensor] = {}
    edges = Edges()
    for index in steps[:-1]:
        step = program[index]
        if isinstance(step, Place):
            given = inputs[index, step.var]
            leaf = given.detach() if _is_unchanged(given, step) else _laid_out(given, step)
            tensors[step.hidden_leaf or step.var] = leaf.requires_grad_(step.requires_grad)
            for name, setting in step.settings.items():
                setattr(leaf, name, setting)
            if step.hidden_leaf:
                tensors[step.var] = leaf.clone()
            written = step.writes
        else:
            assert isinstance(step, Call)
            _run_in_same_graph(step, tensors, index in faulty)
            written = [*variables(step.result), *step.code.entries.values(), *step.changed]
            written += step.all_gradients.values()
        for var in written:
            if var in tensors:
                if isinstance(step, Call) and (index, var) in inputs:
                    if reorder := rule_for(step.op.name).reorder:
                        tensors[var] = reorder(inputs[index, var], tensors[var])
                    overwrite(tensors[var], inputs[index, var])
                edges.note(index, var, tensors[var])
    handed: Results = {}

    def hand_over(key: Edge, gradient: torch.Tensor) -> torch.Tensor | None:
        taken = None
        if key in inputs:  # all at once, though the step may hand it over in parts
            taken = torch.zeros_like(gradient) if key in handed else inputs[key].to(gradient.dtype, copy=True)
        handed[key] = handed[key] + gradient.detach() if key in handed else gradient.detach()
        return taken

    backward = program[steps[-1]]
    assert isinstance(backward, Call)
    with edges.watching([i for i in steps[:-1] if isinstance(program[i], Call)], lambda _: None, hand_over):
        result = run_call(backward, tensors)
    return results_by_key(result, tensors) | handed


def _run_in_same_graph(step: Call, tensors: dict[Var, torch.Tensor], is_faulty: bool) -> None:
    """Whether a cast returns its input depends on the dtypes, but the edges must be the same in float64."""
    given = {var: tensors[var] for var in step.reads if var in tensors}
    run_call(replace(step, with_numpy=None), tensors)  # gradients are torch's
    for var in variables(step.result):
        result = tensors[var]
        if var in given:
            tensors[var] = result if var in step.changed else given[var]
        # The values of a wrong view must not be written through to its base.
        elif any(
            gradient is result or (is_faulty and _is_view(result, gradient)) for gradient in given.values()
        ):
            with modes_of(step):
                tensors[var] = result.clone()


def _is_view(tensor: torch.Tensor, of: torch.Tensor) -> bool:
    return tensor.layout is of.layout is torch.strided and tensor.untyped_storage() is of.untyped_storage()


def _is_unchanged(given: torch.Tensor, step: Place) -> bool:
    """Whether no step writes to it, so that it needs no copy."""
    return (step.is_gradient or step.hidden_leaf is not None) and given.stride() == step.value.stride()


def _laid_out(given: torch.Tensor, step: Place) -> torch.Tensor:
    return torch.empty_like(step.value, dtype=given.dtype).copy_(given)
