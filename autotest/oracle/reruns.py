"""The reference as a function of the target's own values: one step, or a whole backward pass."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from autotest.oracle.rounding import Tensors
from autotest.oracle.trace import RESULT, SCALAR, as_tensor
from autotest.program.edges import Edges
from autotest.program.replay import overwrite, run_call, widened
from autotest.program.steps import Call, Place, Step, Var, variables
from autotest.program.tree import leaves

NUMBERS = (bool, int, float, complex, np.generic, np.ndarray)


def _results(result: Any, tensors: dict[Var, torch.Tensor]) -> dict[str, torch.Tensor]:
    found = {var.key: tensor.detach() for var, tensor in tensors.items()}
    for path, leaf in leaves(result):
        if isinstance(leaf, torch.Tensor):
            found[RESULT + path] = leaf.detach()
        elif isinstance(leaf, NUMBERS):
            found[SCALAR + path] = as_tensor(leaf)
    return found


def rerun_step(step: Call, inputs: Tensors) -> dict[str, torch.Tensor]:
    """Run one step on copies of `inputs` that share memory as the originals did."""
    tensors: dict[Var, torch.Tensor] = {}
    blocks: dict[int, torch.Tensor] = {}
    for var in (*step.memory, *step.reads):
        if (span := step.memory.get(var)) is None:
            tensors[var] = inputs[var].clone()
        elif var in inputs:
            block = blocks.setdefault(span.block, inputs[var].new_zeros(span.length))
            tensors[var] = block.as_strided(span.shape, span.stride, span.offset)
            overwrite(tensors[var], inputs[var])
    return _results(run_call(step, tensors), tensors)


def rerun_backward(
    program: list[Step], steps: list[int], dtypes: dict[Hashable, torch.dtype], inputs: Tensors
) -> dict[str, torch.Tensor]:
    """Run `steps`, the last being the backward pass, and after each take over the target's values.

    `inputs` has those by step and variable. So `relu` and `max` go the way that they went on the target,
    and the gradients differ only by what the backward pass itself did.
    """
    wide = any(tensor.dtype != dtypes[key] for key, tensor in inputs.items())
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
            run_call(step, tensors)
            written = [*variables(step.result), *step.changed, *(step.gradients or {}).values()]
        for var in written:
            if var in tensors:
                if isinstance(step, Call) and (index, var) in inputs:
                    tensors[var] = widened(tensors[var]) if wide else tensors[var]
                    overwrite(tensors[var], inputs[index, var])
                edges.note(index, var, tensors[var])
    handed: dict[str, torch.Tensor] = {}

    def hand_over(key: str, gradient: torch.Tensor) -> None:
        handed[key] = handed.get(key, 0) + gradient.detach()

    backward = program[steps[-1]]
    assert isinstance(backward, Call)
    with edges.watching([i for i in steps[:-1] if isinstance(program[i], Call)], lambda _: None, hand_over):
        result = run_call(backward, tensors)
    return _results(result, tensors) | handed
