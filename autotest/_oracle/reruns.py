"""The reference as a function of the target's own values: one step, or a whole backward pass."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

import torch

from autotest._oracle.results import results_by_key
from autotest._oracle.rounding import Tensors
from autotest._oracle.rules import rule_arguments, rule_for
from autotest._program.edges import Edges
from autotest._program.replay import overwrite, run_call, widened
from autotest._program.steps import Call, Place, Step, Var, variables


def rerun_step(step: Call, inputs: Tensors, chosen: torch.Tensor | None = None) -> dict[str, torch.Tensor]:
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
    for var, leaf in step.leaves.items():
        if var not in step.memory:
            source = tensors[leaf or var] = tensors[var].requires_grad_()
            tensors[var] = source if leaf == var else source.clone()
    result = run_call(step, tensors)
    if chosen is not None and (nearest := rule_for(step.op.name).nearest):
        args, kwargs = rule_arguments(step, {var: inputs[var] for var in step.reads})
        own = tensors[step.outcome]
        overwrite(own, nearest(chosen, own.detach(), *args, **kwargs))
    return results_by_key(result, tensors)


def rerun_backward(
    program: list[Step],
    steps: list[int],
    dtypes: dict[Hashable, torch.dtype],
    opened: Mapping[str, torch.Tensor],
    inputs: Tensors,
) -> dict[str, torch.Tensor]:
    """Run `steps`, the last being the backward pass, and after each take over the target's values.

    `inputs` has those by step and variable. So `relu` and `max` go the way that they went on the target,
    and the gradients differ only by what the backward pass itself did. It may also have, by an edge's
    key, a gradient to take over: all of it, or the elements that are marked in `opened`.
    """
    wide = any(inputs[key].dtype != dtype for key, dtype in dtypes.items())
    tensors: dict[Var, torch.Tensor] = {}
    edges = Edges()
    for index in steps[:-1]:
        step = program[index]
        if isinstance(step, Place):
            leaf = torch.empty_like(step.value, dtype=inputs[index, step.var].dtype).copy_(
                inputs[index, step.var]
            )
            tensors[step.holder or step.var] = leaf.requires_grad_(step.requires_grad)
            if step.holder:
                tensors[step.var] = leaf.clone()
            written = step.writes
        else:
            run_call(replace(step, with_numpy=None), tensors)  # gradients are torch's
            written = [*variables(step.result), *step.changed, *step.all_gradients.values()]
        for var in written:
            if var in tensors:
                if isinstance(step, Call) and (index, var) in inputs:
                    if reorder := rule_for(step.op.name).reorder:
                        tensors[var] = reorder(inputs[index, var], tensors[var])
                    tensors[var] = widened(tensors[var]) if wide else tensors[var]
                    overwrite(tensors[var], inputs[index, var])
                edges.note(index, var, tensors[var])
    handed: dict[str, torch.Tensor] = {}

    def hand_over(key: str, gradient: torch.Tensor) -> torch.Tensor | None:
        taken = None
        if key in inputs:  # all at once, though the step may hand it over in parts
            taken = torch.zeros_like(gradient) if key in handed else inputs[key].to(gradient.dtype)
            taken = taken.where(opened[key], gradient) if key in opened else taken
        handed[key] = handed.get(key, 0) + (gradient.detach() if taken is None else taken)
        return taken

    backward = program[steps[-1]]
    assert isinstance(backward, Call)
    with edges.watching([i for i in steps[:-1] if isinstance(program[i], Call)], lambda _: None, hand_over):
        result = run_call(backward, tensors)
    return results_by_key(result, tensors) | handed
