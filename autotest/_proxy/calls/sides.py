"""How each side runs a call: the reference on torch or on NumPy, and a target whose tensors are torch's."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch

from autotest._catalog.conventions import Unfit
from autotest._catalog.counterparts import call_with_numpy, counterpart_of
from autotest._proxy.calls.state import CallState
from autotest._proxy.tensors.values import NO_CONTEXT, Value


class Side(Protocol):
    """One way to run a call. `args` and `kwargs` already hold this side's own tensors and objects."""

    def run(self, call: CallState, args: Any, kwargs: dict[str, Any]) -> Any: ...


class TorchReference:
    """Plain torch as the reference."""

    def run(self, call: CallState, args: Any, kwargs: dict[str, Any]) -> Any:
        return call.op.reference(*args, **kwargs)


class NumpyReference:
    """NumPy as the reference, with torch standing in where NumPy has no counterpart.

    The step notes which of them answered, so that no later run of it mixes up the two.
    """

    def run(self, call: CallState, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            counterpart = counterpart_of(call.op)
            if call.step.modes.autocast:
                raise Unfit("NumPy has no autocast")
        except Unfit as why:
            call.amend(without_numpy=str(why))
            return call.op.reference(*args, **kwargs)
        result, answered, why_not = call_with_numpy(
            counterpart, call.op.reference, args, kwargs, lenient=True
        )
        again = functools.partial(call_with_numpy, counterpart) if answered else None
        call.amend(with_numpy=again, without_numpy=why_not)
        return result


REFERENCES: dict[str, Side] = {"torch": TorchReference(), "numpy": NumpyReference()}


class TorchTarget:
    """A target that takes torch's own calls, such as DTensor. `ForeignTarget` overrides what others need."""

    def prepare(self, call: CallState, reference_arguments: Callable[[], Any]) -> None:
        """Called before the reference runs, which may change its arguments."""

    def operands(self, call: CallState) -> Callable[[Value], Any]:
        """Gives the tensor that the call gets for each input."""
        return lambda value: value.target

    def check_shared_write(self) -> None:
        """Called when a write also shows in another tensor. Raises if that cannot be compared."""

    def run(self, call: CallState, args: Any, kwargs: dict[str, Any]) -> Any:
        return call.recorder.target.call(call.step.counterpart or call.op.target, args, kwargs)


def target_autocast(call: CallState) -> AbstractContextManager[Any]:
    """The body's `autocast` may name the CPU, so a target on another device needs one of its own."""
    cast, device = call.step.modes.autocast, call.step.placement.type
    return torch.autocast(device, cast) if cast is not None and device != "cpu" else NO_CONTEXT
