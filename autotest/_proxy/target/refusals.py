"""Tell a target that declines a call from one that fails in it.

An adapter's `refuses` sees only the error. This module also knows the call, and so can tell an error that is
about the call from one about something that the target made on its way, such as a cast to another dtype.
"""

import re
from dataclasses import dataclass

import torch

from autotest._core.objects.tree import leaves_of_type
from autotest._oracle.evidence.trace import Trace
from autotest._program.replay import dtype_name
from autotest._program.steps import Call, needed_steps
from autotest._ranks.devices import error_of_holding
from autotest.targets._origins import is_from_kernel, origin_of, unwrapped
from autotest.targets.protocol import Target

# How the kernels of torch and of Paddle name a dtype that they lack.
_LACKED_DTYPE = re.compile(
    r"not implemented for '(?:torch\.)?(\w+)'|not implemented for (?:data )?type [`'](\w+)|"
    r"kernel with key \(\w+, [\w()]+, (\w+)\)"
)
_LACKED_BACKEND = re.compile(r"with arguments from the '(\w+)' backend")
# gloo and NCCL do not say which dtype they lack.
_LACKED_COLLECTIVE = re.compile("Invalid scalar type|data type is not supported for NCCL")
_IN_ALL_COLLECTIVES = frozenset(
    ("float32", "float64", "float16", "bfloat16", "int8", "uint8", "int32", "int64", "bool")
)
_C_NAMES = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "byte": "uint8",
    "char": "int8",
    "short": "int16",
    "int": "int32",
    "long": "int64",
    "complexhalf": "complex32",
    "complexfloat": "complex64",
    "complexdouble": "complex128",
}
_UNSUPPORTED = re.compile(r"unsupported|(not|n't) (yet |currently )?(support|implement)", re.I)
_NO_DERIVATIVE = re.compile(r"derivative for .* is not implemented")


@dataclass(frozen=True)
class _Asked:
    """What a step asked of the target."""

    dtypes: frozenset[str]
    device: str
    is_users_code: bool


def is_refusal(target: Target, error: BaseException, trace: Trace, index: int) -> bool:
    """Whether `error`, which the target raised in step `index`, says that it does not support that call."""
    if not isinstance(error, Exception):
        return False
    asked, origin = _asked(trace, index), unwrapped(error)
    text, is_on_device = str(origin), asked.device != "cpu" and target.calls is None
    if is_on_device and _cannot_hold_a_dtype(origin, asked):
        return True
    if not (target.refuses(error) or (is_on_device and _kernel_declines(origin, asked))):
        return False
    if _LACKED_COLLECTIVE.search(text):
        return not asked.dtypes <= _IN_ALL_COLLECTIVES
    if target.calls is not None and not asked.is_users_code:
        return True  # the casts in a counterpart are the adapter's, which stands for the call itself
    if _names_what_the_call_lacks(text, asked):
        return False
    if not is_from_kernel(origin) or _NO_DERIVATIVE.search(text):
        return True
    # The reference has just run this call on the CPU's kernels. So a target that is built on those same
    # kernels has reached this one by a way of its own, and only one with other kernels can lack it.
    return asked.device != "cpu" or not target.shards or target.calls is not None


def _cannot_hold_a_dtype(error: BaseException, asked: _Asked) -> bool:
    """Whether the call has a dtype that the device lacks altogether, and this is how the device says so."""
    return any(type(error_of_holding(getattr(torch, name))) is type(error) for name in asked.dtypes)


def _kernel_declines(error: BaseException, asked: _Asked) -> bool:
    """A back end need not use `NotImplementedError`. It must then say that it, or a dtype, is the reason."""
    origin, text = origin_of(error), str(error)
    if origin is None or origin.is_decision_of_torch or asked.is_users_code:
        return False
    reason = rf"\b({re.escape(asked.device)}|dtypes?|data ?types?)\b"
    return bool(_UNSUPPORTED.search(text) and (_LACKED_DTYPE.search(text) or re.search(reason, text, re.I)))


def _names_what_the_call_lacks(text: str, asked: _Asked) -> bool:
    if match := _LACKED_DTYPE.search(text):
        name = match[match.lastindex or 0].lower().removesuffix("_t")
        name = _C_NAMES.get(name, name)
        return isinstance(getattr(torch, name, None), torch.dtype) and name not in asked.dtypes
    if match := _LACKED_BACKEND.search(text):
        return match[1].lower().removeprefix("autograd") not in (asked.device, "privateuse1")
    return False


def _asked(trace: Trace, index: int) -> _Asked:
    """A call has the dtypes of its arguments and results, and a backward pass those of all its steps."""
    step = trace.program[index]
    is_pass = isinstance(step, Call) and step.gradients is not None
    dtypes, is_users_code = set[str](), False
    for at in needed_steps(trace.program, [index]) if is_pass else [index]:
        each = trace.program[at]
        dtypes.update(tensor.dtype for tensor in trace.seen.inputs.get(at, ()))
        dtypes.update(dtype_name(result.dtype) for result in trace.expected.get(at, {}).values())
        if isinstance(each, Call):
            named = leaves_of_type(torch.dtype, (each.args, each.kwargs, each.modes.autocast))
            dtypes.update(map(dtype_name, named))
            is_users_code |= each.op.custom
    return _Asked(frozenset(dtypes), step.placement.type, is_users_code)
