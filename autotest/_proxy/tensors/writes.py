"""Find what a step wrote to, besides its results: arguments, tensors that share their memory, gradients."""

from collections.abc import Sequence

import torch

from autotest._program.steps import Span, Var
from autotest._proxy.tensors.values import Value, address


def bystanders(everything: Sequence[Value], inputs: Sequence[Value]) -> list[Value]:
    """The tensors besides the arguments that the user could still see change."""
    return [v for v in everything if v.snapshot is not None and v not in inputs and v.handle() is not None]


def written(everything: Sequence[Value], inputs: list[Value], anywhere: bool) -> list[Value]:
    """The tensors that the reference wrote to. A call with state of its own may have written `anywhere`."""
    watched = inputs + bystanders(everything, inputs) if anywhere else inputs
    changed = [value for value in dict.fromkeys(watched) if value.was_written()]
    if blocks := {address(value.reference) for value in changed} - {0}:
        others = bystanders(everything, [*inputs, *changed])
        changed += [value for value in others if address(value.reference) in blocks]
    return changed


def shared_memory(changed: Sequence[Value], inputs: Sequence[Value]) -> dict[Var, Span]:
    """Where each tensor lies that shares written memory with another."""
    spans: dict[Var, Span] = {}
    for block in {address(value.reference) for value in changed} - {0}:
        mates = {value for value in (*changed, *inputs) if address(value.reference) == block}
        if len(mates) > 1 and len({value.reference.dtype for value in mates}) == 1:
            spans |= {
                value.placed: _span(value.reference) for value in sorted(mates, key=lambda v: v.placed.number)
            }
    return spans


def _span(tensor: torch.Tensor) -> Span:
    length = tensor.untyped_storage().nbytes() // tensor.element_size()
    return Span(address(tensor), length, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
