"""How a target whose tensors are not torch's, such as Paddle, runs a call."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from autotest._catalog.names import op_name
from autotest._core.objects.modules import WithModules
from autotest._program.steps import Call, Op, Redistribution
from autotest._proxy.calls.sides import TorchTarget
from autotest._proxy.calls.state import CallState
from autotest._proxy.target.gradient_hooks import GradientHooks
from autotest._proxy.tensors.running import running
from autotest._proxy.tensors.values import Value
from autotest.targets.mapping import CallMap

_VIEWS = "it writes to memory that another tensor shares, and frameworks differ in which results are views"


class ForeignTarget(TorchTarget):
    """Translates each call, and gives it copies of its inputs, on which hooks watch the backward pass."""

    def __init__(self, calls: CallMap) -> None:
        self._calls = calls

    def prepare(self, call: CallState, reference_arguments: Callable[[], Any]) -> None:
        with running(None):
            call.amend(counterpart=_counterpart(self._calls, call.step, *reference_arguments()))

    def operands(self, call: CallState) -> Callable[[Value], Any]:
        step, hooks = call.step, call.recorder.edges
        if step.memory:
            self.check_shared_write()
        if not (isinstance(hooks, GradientHooks) and step.differentiable) or step.all_gradients:
            return super().operands(call)
        call.copies = {v: hooks.hooked(call.index, v.placed, v.target) for v in dict.fromkeys(call.inputs)}
        for value in set(call.changed) & call.copies.keys():
            value.target = call.copies[value]  # the write goes into its graph
        return call.copies.__getitem__

    def check_shared_write(self) -> None:
        raise NotImplementedError(_VIEWS)


def _declining(why: str) -> Callable[..., Any]:
    def decline(*_: Any, **__: Any) -> Any:
        raise NotImplementedError(why)

    return decline


def _code(function: Any) -> Any:
    """What two copies of an object, or their methods, have in common."""
    whole = inspect.isroutine(function) or isinstance(function, type | functools.partial)
    return getattr(function, "__func__", function if whole else type(function))


def _has_own_target(op: Op) -> bool:
    """Whether the user wrote the target's side for the target. Objects with state have been asked before."""
    if isinstance(op.target, WithModules) or op_name(op.target).startswith("torch."):
        return False
    return _code(op.target) is not _code(op.reference) or not op.repeatable


def _counterpart(calls: CallMap, step: Call, args: Any, kwargs: dict[str, Any]) -> Callable[..., Any]:
    """What the target calls. `args` are the reference's, before it has run."""
    op = step.op
    if step.modes.autocast is not None:
        return _declining("torch's autocast has no counterpart")
    if isinstance(op.reference, Redistribution) or (op.custom and _has_own_target(op)):
        return op.target
    if op.custom and not op_name(op.target).startswith("torch."):
        return _declining(f"it is written for torch; give dual() a target in {calls.framework.__name__}")
    try:
        return calls.translate(op.target if op.custom else op.reference, args, kwargs)
    except NotImplementedError as why:
        return _declining(str(why))
