"""The gradients that a step leaves in `.grad`: a backward pass, or the user's code that runs one."""

from typing import TYPE_CHECKING

import torch

from autotest._proxy.blanks import zeros_like
from autotest._proxy.values import Value

if TYPE_CHECKING:
    from autotest._proxy.calls import DualCall


def note_reference_gradients(call: "DualCall") -> None:
    recorder = call.recorder
    for leaf in call.leaves:
        gradient = leaf.reference.grad
        value = recorder.by_reference.get(id(gradient))
        if gradient is not None and (value is None or call.step.gradients is not None or value.was_written()):
            value = value or recorder.register(
                Value(gradient, recorder), leaf.placement or call.step.placement
            )
            call.gradients[leaf] = value
            recorder.trace.expected[call.index][value.key] = value.take_snapshot()
    found = call.step.left_gradients if call.step.gradients is None else call.step.gradients
    found.update({leaf.placed: gradient.placed for leaf, gradient in call.gradients.items()})


def note_target_gradients(call: "DualCall") -> None:
    recorder, index = call.recorder, call.index
    for leaf in call.leaves:
        left = None if leaf.target is None else recorder.target.gradient(leaf.target)
        gradient = recorder.target.adopt(left, call.step.placement)
        if (value := call.gradients.get(leaf)) is not None:
            missing = gradient is None and leaf.target is not None
            if missing and call.step.counterpart and not value.reference.any():
                with torch.no_grad():  # another framework may leave none where torch leaves zeros
                    gradient = zeros_like(recorder.target, leaf.target)
            value.target, value.piece = gradient, None
            if gradient is not None:
                recorder.observe(index, value)
        elif (
            gradient is not None
            and leaf.reference.grad is None
            and recorder.holds(index)
            and recorder.read(gradient).local.any()
        ):
            message = "expected no gradient for a tensor, actual one that is not zero"
            recorder.note(
                index, "gradient", message, blame=recorder.blame, witness={"key": f"{leaf.key}.grad"}
            )
    for value in recorder.values if call.gradients else ():
        alike = value.holder and value.reference.shape == value.holder.reference.shape  # unless `t_()`
        if alike and value.holder and value.holder in call.gradients and value.target is not None:
            # So that `x.reference.grad` and `x.target.grad` show it too.
            value.reference.grad = value.holder.reference.grad
            if isinstance(value.target, torch.Tensor):
                value.target.grad = value.holder.target.grad
