"""Compare whether the two sides' tensors require a gradient."""

from typing import Any

import torch

from autotest._oracle.evidence.kinds import WrongRequiresGrad
from autotest._oracle.tensors.results import label
from autotest._program.replay import is_inexact
from autotest._proxy.calls.state import CallState
from autotest._proxy.tensors.values import Value

# torch keeps the graph through these steps, to hand back zeros. Other frameworks end it there.
_FLAT = frozenset(f"{name}Backward" for name in ("Ceil", "Floor", "Round", "Sign", "Trunc"))


def compare_requires_grad(call: CallState, value: Value, tensor: Any, key: str | None = None) -> None:
    """`tensor` is what the target has for `value` after the call. `key` names it, if its own does not."""
    recorder, due = call.recorder, value.reference.requires_grad
    if due == recorder.target.requires_grad(tensor) or not is_inexact(value.reference.dtype):
        return
    # Once the sides differ, so does all that is computed from them, and only the first step is at fault.
    is_excused = any(each.graphs_differ for each in call.inputs) or _means_nothing(call, value, tensor)
    is_excused = is_excused or (recorder.target.calls is not None and _is_flat(value.reference))
    call.graphs_differ.append(value)
    if not recorder.holds(call.index):
        return
    if not is_excused:
        key = key or value.key
        message = f"{label(call.step, key)}: expected requires_grad={due}, actual {not due}"
        recorder.note(call.index, "gradient", message, evidence=WrongRequiresGrad(key=key))
    elif due:
        recorder.note(call.index, "detached", "the result does not require a gradient")


def _is_flat(tensor: torch.Tensor) -> bool:
    return tensor.grad_fn is not None and tensor.grad_fn.name().rstrip("01") in _FLAT


def _means_nothing(call: CallState, value: Value, tensor: Any) -> bool:
    """Under `no_grad`, a view or the input itself keeps the flag and a copy does not. Either may be given."""
    if any(map(_is_view_without_graph, (value.reference, tensor))):
        return True
    if call.step.modes.grad:
        return False
    is_an_input = value in call.inputs or any(each.target is tensor for each in call.inputs)
    return is_an_input or not isinstance(tensor, torch.Tensor)


def _is_view_without_graph(tensor: Any) -> bool:
    if not (isinstance(tensor, torch.Tensor) and tensor.requires_grad and tensor._base is not None):
        return False
    try:
        return tensor._base.requires_grad and tensor.grad_fn is None
    except RuntimeError:  # its base has changed since
        return True
