"""The gradients that a step leaves in `.grad`: a backward pass, or the user's code, which may set any."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from autotest._oracle.evidence.kinds import WrongTensor
from autotest._program.replay import gradient_of
from autotest._proxy.calls.state import CallState
from autotest._proxy.tensors.undefined import zeros_like
from autotest._proxy.tensors.values import Value


def can_take(tensor: torch.Tensor, gradient: torch.Tensor) -> bool:
    """Whether it can be the tensor's `.grad`. It cannot after `t_()`, or under another `grad_dtype`."""
    return (tensor.shape, tensor.dtype) == (gradient.shape, gradient.dtype)


def _with_hidden_leaf(call: CallState, side: str) -> Iterator[tuple[Value, torch.Tensor, torch.Tensor]]:
    """Each drawn tensor that can have the gradient of its hidden leaf, and both as that side has them."""
    for value in call.recorder.values:
        drawn, leaf = getattr(value, side), getattr(value.hidden_leaf, side, None)
        if not (isinstance(drawn, torch.Tensor) and isinstance(leaf, torch.Tensor)):
            continue
        if can_take(drawn, leaf if leaf.grad is None else leaf.grad):
            yield value, drawn, leaf


@contextmanager
def sharing_gradients(call: CallState, side: str) -> Iterator[None]:
    """The user's code finds the gradient of a hidden leaf on its drawn tensor, and may replace it there.

    If the code also runs a backward pass to the leaf, the leaf keeps what that pass has left.
    """
    shown = {value: leaf.grad for value, _, leaf in _with_hidden_leaf(call, side)}
    with ExitStack() as hooks:
        for value, drawn, leaf in _with_hidden_leaf(call, side):
            drawn.grad = shown[value]
            if side == "reference" and shown[value] is not None:
                hook = leaf.register_post_accumulate_grad_hook(lambda _, v=value: call.accumulated.add(v))
                hooks.callback(hook.remove)
        yield
    for value, drawn, leaf in _with_hidden_leaf(call, side):
        if value not in shown or (gradient := gradient_of(drawn)) is shown[value]:
            continue
        assert value.hidden_leaf is not None
        if value not in call.accumulated and leaf.grad is shown[value]:
            leaf.grad = gradient
            if side == "reference":
                replaced = {value.placed: value.hidden_leaf.placed}
                call.amend_code(replaced_gradients=call.step.code.replaced_gradients | replaced)
        elif side == "reference":
            call.leaves.append(value)


def note_reference_gradients(call: CallState) -> None:
    recorder = call.recorder
    for leaf in call.leaves:
        if (gradient := gradient_of(leaf.reference)) is None:
            continue
        value = recorder.by_reference.get(id(gradient))
        is_new = call.step.gradients is not None or gradient is not call.earlier_gradients.get(leaf)
        if value is None or is_new or value.was_written():
            value = value or recorder.register(
                Value(gradient, recorder), leaf.placement or call.step.placement
            )
            call.gradients[leaf] = value
            recorder.trace.expected[call.index][value.key] = value.take_snapshot()
    if found := {leaf.placed: gradient.placed for leaf, gradient in call.gradients.items()}:
        if call.step.gradients is None:
            call.amend_code(left_gradients=found)
        else:
            call.amend(gradients=found)


def note_target_gradients(call: CallState) -> None:
    for leaf in call.leaves:
        _note_target_gradient(call, leaf)
    for side in ("reference", "target") if call.gradients else ():
        for _, drawn, hidden in _with_hidden_leaf(call, side):
            drawn.grad = hidden.grad  # so that `x.reference.grad` and `x.target.grad` show it too


def _note_target_gradient(call: CallState, leaf: Value) -> None:
    recorder, index = call.recorder, call.index
    left = None if leaf.target is None else gradient_of(leaf.target, recorder.target.gradient)
    gradient = recorder.target.adopt(left, call.step.placement)
    if (value := call.gradients.get(leaf)) is not None:
        missing = gradient is None and leaf.target is not None
        if missing and call.step.counterpart and not value.reference.any():
            with torch.no_grad():  # another framework may leave none where torch leaves zeros
                gradient = zeros_like(recorder.target, leaf.target)
        value.target, value.piece = gradient, None
        if gradient is not None:
            recorder.observe(index, value)
    elif (due := gradient_of(leaf.reference)) is None:
        if gradient is not None and recorder.holds(index) and recorder.read(gradient).local.any():
            _note_wrong(call, leaf, "expected no gradient for a tensor, actual one that is not zero")
    elif leaf.target is not None and (kept := recorder.by_reference[id(due)]).target is not None:
        if gradient is None and recorder.holds(index) and due.any():
            _note_wrong(call, leaf, "expected a tensor to keep its gradient, actual None")
        elif gradient is not None and gradient is not kept.target:
            kept.target = gradient
            recorder.observe(index, kept, on_all_ranks=False)


def _note_wrong(call: CallState, leaf: Value, message: str) -> None:
    evidence = WrongTensor(key=f"{leaf.key}.grad")
    call.recorder.note(call.index, "gradient", message, blame=call.recorder.blame, evidence=evidence)
