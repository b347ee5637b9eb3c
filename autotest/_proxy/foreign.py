"""What a step needs on a target whose tensors are not torch's."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from autotest._catalog.names import op_name
from autotest._program.modules import WithModules
from autotest._program.steps import Call, Op, Redistribution
from autotest.targets.mapping import CallMap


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


def counterpart(calls: CallMap, step: Call, args: Any, kwargs: dict[str, Any]) -> Callable[..., Any]:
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
