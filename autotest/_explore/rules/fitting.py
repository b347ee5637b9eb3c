"""Make a call of one overload from that of another: in place, with `out=`, with a scalar, or foreach."""

import faulthandler
import os
import re
import signal
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from autotest._catalog.overloads import parameters_of
from autotest._explore.rules.harvest import ValidCall, plain_copy

_UNCHECKED = r"^aten\.(_(?!_|foreach)|native_)|backward|^(?!aten\.|prims\.)"
_PATIENCE = 5  # seconds
_ABSENT: Any = object()
_ENUMS = {"ScalarType": torch.dtype, "MemoryFormat": torch.memory_format}
_PLACES = ("device", "layout", "pin_memory", "generator")


def type_of(parameter: Any) -> str:
    """Such as `Tensor`, `List[int]` or `number`, without `Optional` around it."""
    return re.sub(r"Optional\[(\w+|\w+\[\w+\])\]", r"\1", str(parameter.real_type).replace("SymInt", "int"))


@cache
def without_outs(op: Any) -> Any:
    """The overload that returns what this one writes to its `out` arguments; or the op, if it has none."""
    own = [(parameter.name, type_of(parameter)) for parameter in parameters_of(op) if not parameter.is_out]
    if len(own) == len(parameters_of(op)):
        return op
    home, name = getattr(torch.ops, op.namespace), op.overloadpacket.__name__
    packets = [getattr(home, stem) for stem in (name, f"{name}_functional") if hasattr(home, stem)]
    for other in (getattr(packet, overload) for packet in packets for overload in packet.overloads()):
        theirs = parameters_of(other)
        extra = [parameter for parameter in theirs if (parameter.name, type_of(parameter)) not in own]
        if len(theirs) - len(extra) == len(own) and all(e.kwarg_only and not e.is_out for e in extra):
            return other
    return None


def _as_number(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value.reshape(-1)[0].item() if value.numel() else _ABSENT


def _converted(value: Any, kind: str, like: torch.dtype) -> Any:
    is_list = isinstance(value, list | tuple)
    if value is None:
        return None
    if kind == "Tensor" and isinstance(value, int | float):
        return torch.tensor(value, dtype=like if like.is_floating_point or type(value) is int else None)
    if kind in _ENUMS:  # torch takes any integer for one, and reads out of bounds with it
        return value if isinstance(value, _ENUMS[kind]) else _ABSENT
    if kind in ("number", "float"):
        return _as_number(value)
    if kind == "List[Tensor]" and isinstance(value, torch.Tensor):
        return [value, value.clone()]
    if kind == "List[number]" and not is_list:
        return _ABSENT if (number := _as_number(value)) is _ABSENT else [number, number]
    if kind == "List[int]" and type(value) is int:
        return [value]
    return value[0] if kind == "int" and is_list and len(value) == 1 else value


def fitted(op: Any, call: ValidCall) -> ValidCall | None:
    """Arguments go by their names if those are all that the op needs, and else by their order."""
    parameters = [parameter for parameter in parameters_of(op) if parameter.name not in _PLACES]
    needed = [parameter.name for parameter in parameters if not parameter.has_default_value()]
    named = call.named
    if not set(needed) <= set(named):
        positional = [parameter.name for parameter in parameters if not parameter.kwarg_only]
        values = [*call.args, *(value for name, value in call.kwargs.items() if name not in positional)]
        named = dict(zip(positional, values[: max(len(call.args), len(needed))], strict=False)) | call.kwargs
    first = next((value for value in named.values() if isinstance(value, torch.Tensor)), torch.zeros(()))
    given: dict[str, Any] = {}
    for parameter in parameters:
        # foreach's `scalars` has a number for each list item.
        if parameter.name == "scalars" and type_of(parameter) == "Tensor":
            given[parameter.name] = torch.tensor([2.0, 0.5])
        elif parameter.name in named:
            given[parameter.name] = _converted(named[parameter.name], type_of(parameter), first.dtype)
        elif parameter.name in needed:
            given[parameter.name] = None if str(parameter.type).startswith("Optional") else _ABSENT
    return None if any(value is _ABSENT for value in given.values()) else arranged(op, given, call.ranges)


def arranged(op: Any, given: dict[str, Any], ranges: Any) -> ValidCall:
    """The call with its arguments by position, as far as they can be."""
    args, rest = [], dict(given)
    for parameter in parameters_of(op):
        if parameter.kwarg_only or parameter.name not in rest:
            break
        args.append(rest.pop(parameter.name))
    return ValidCall(op, tuple(args), rest, ranges)


def runs(call: ValidCall) -> bool:
    args, kwargs = plain_copy((call.args, call.kwargs))
    try:
        call.op(*args, **kwargs)
    except Exception:
        return False
    return True


def those_that_run(calls: Sequence[ValidCall]) -> list[ValidCall]:
    """A low-level kernel may crash on arguments that it does not check, so it is tried in a child process."""
    if not calls or not re.search(_UNCHECKED, str(calls[0].op)):
        return list(filter(runs, calls))
    verdicts = b""
    while len(verdicts) < len(calls):
        reading, writing = os.pipe()
        if not (child := os.fork()):
            try:
                faulthandler.disable()
                torch.set_num_threads(1)
                for call in calls[len(verdicts) :]:
                    signal.alarm(_PATIENCE)
                    os.write(writing, bytes([runs(call)]))
            finally:
                os._exit(0)
        os.close(writing)
        with open(reading, "rb") as pipe:
            verdicts += pipe.read() + b"\0"  # the last is for the call that it died in, if any
        os.waitpid(child, 0)
    return [call for call, verdict in zip(calls, verdicts, strict=False) if verdict]
