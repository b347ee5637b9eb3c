"""One step of the reference as a function of the target's own values."""

from typing import Any

import torch

from autotest._oracle.rules import rule_arguments, rule_for
from autotest._oracle.tensors.difference import Tensors
from autotest._oracle.tensors.results import results_by_key
from autotest._program.edges import Key
from autotest._program.replay import overwrite, run_call
from autotest._program.steps import Call, Var


def rerun_step(step: Call, inputs: Tensors, chosen: torch.Tensor | None = None) -> dict[Key, torch.Tensor]:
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
