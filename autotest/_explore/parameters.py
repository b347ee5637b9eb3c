"""Which parameter each number of a sample is given for, and what kind of number that takes.

torch checks few of its arguments, so that it accepts a call does not show that the call means anything.
"""

import inspect
import re
from enum import Enum
from functools import cache
from typing import Any

import torch

from autotest._catalog.opinfo import is_module


class ParameterRole(Enum):
    """What a parameter's numbers mean, which decides the values that it may be given."""

    DIMENSION = "dimension"  # of a tensor, counted from either end
    OPERAND = "operand"  # a number of either sign, to compute with
    COUNT = "count"  # a size, a step or a number of things
    CODE = "code"  # it stands for one of a few alternatives
    UNKNOWN = "unknown"


_NAMES = {
    ParameterRole.DIMENSION: (
        r"(start_|end_|reduce_|batch_)?(dim|dimension|axis)[s012]?|axes|source|destination"
    ),
    ParameterRole.OPERAND: (
        r"other|value|fill_value|scalar|alpha|exponent|min|max|min_val|max_val|threshold|negative_slope|"
        r"nan|posinf|neginf|offset|diagonal|shifts?|decimals|ignore_index|padding_idx|index|start|end|"
        r"factor|scale|padding_value|constant"
    ),
    ParameterRole.COUNT: (
        r"[kns]|n_\w+|num_\w+|(\w+_)?(size|sizes|length|shape)|chunks|(\w+_)?sections|steps?|"
        r"stride|dilation|(output_)?padding|pad|groups|repeats|reps|times|bins|minlength|correction|"
        r"(up|down)scale_factor"
    ),
    ParameterRole.CODE: r"(\w+_)?(mode|reduction|type|kind|method|code|enum|algorithm|format|normalization)",
}
# Parameters whose names mislead, by op.
_EXCEPTIONS = {
    ("nn.functional.celu", "alpha"): ParameterRole.UNKNOWN,
    ("nn.functional.elu", "alpha"): ParameterRole.UNKNOWN,
    ("nn.functional.softplus", "threshold"): ParameterRole.UNKNOWN,
    ("nn.functional.scaled_dot_product_attention", "scale"): ParameterRole.UNKNOWN,
    ("nn.functional.local_response_norm", "alpha"): ParameterRole.UNKNOWN,
    **{(op, "beta"): ParameterRole.OPERAND for op in ("addmm", "addmv", "addr", "addbmm", "baddbmm")},
    **{(op, "indices"): ParameterRole.COUNT for op in ("tensor_split", "hsplit", "vsplit", "dsplit")},
    ("linalg.vector_norm", "ord"): ParameterRole.OPERAND,
    ("dist", "p"): ParameterRole.OPERAND,
    ("lerp", "weight"): ParameterRole.OPERAND,
    ("rot90", "k"): ParameterRole.OPERAND,
    ("matrix_power", "n"): ParameterRole.OPERAND,
    ("linalg.matrix_power", "n"): ParameterRole.OPERAND,
    ("tile", "dims"): ParameterRole.COUNT,
    ("tensordot", "dims"): ParameterRole.UNKNOWN,
}
# These take each of their numbers as an argument of its own, or are Python's operators.
_BY_OP = {
    **dict.fromkeys(("view", "view_copy", "reshape", "expand", "repeat", "sum_to_size"), "size"),
    "permute": "dims",
    "__getitem__": "index",
    **dict.fromkeys(("__radd__", "__rsub__", "__rmul__", "__rdiv__", "__rmod__", "__rpow__"), "other"),
}
_PATH = re.compile(r"\[0\]\[(\d+)\]|\[1\]\['(\w+)'\]")


def role_of(info: Any, name: str) -> ParameterRole:
    if role := _EXCEPTIONS.get((info.name, name)):
        return role
    return next((role for role, names in _NAMES.items() if re.fullmatch(names, name)), ParameterRole.UNKNOWN)


def parameter_at(info: Any, path: str, value: Any) -> str:
    """The name of the parameter that has the leaf at `path` of (args, kwargs); else its position as text."""
    match = _PATH.match(path)
    if match is None or match[2]:
        return match[2] if match else path
    position = int(match[1])
    if info.name in _BY_OP and position:
        return _BY_OP[info.name]
    signatures = () if is_module(info) else _signatures(info.name, info.op)
    given = [signature[position] for signature in signatures if position < len(signature)]
    fitting = [name for name, kind in given if _fits(kind, value)]
    # Where overloads disagree, nothing is assumed.
    return fitting[0] if len({role_of(info, name) for name in fitting}) == 1 else match[1]


def _fits(kind: str, value: Any) -> bool:
    words = {bool: ("bool",), int: ("int", "float", "number"), float: ("float", "number")}
    return not kind or any(word in kind for word in words.get(type(value), ()))


def schemas_of(name: str, function: Any) -> list[Any]:
    if isinstance(function, torch._ops.OpOverload):
        return [function._schema]
    packet = getattr(torch.ops.aten, name.removeprefix("nn.functional.").replace(".", "_"), None)
    return [getattr(packet, overload)._schema for overload in packet.overloads()] if packet else []


@cache
def _signatures(name: str, function: Any) -> list[list[tuple[str, str]]]:
    """For each overload, the name and the ATen type of each positional parameter."""
    public: Any = None if isinstance(function, torch._ops.OpOverload) else torch
    for part in name.split("."):
        public = getattr(public, part, None)
    for candidate in (getattr(function, "reference", function), public):
        if inspect.isfunction(candidate) and candidate.__name__ != "<lambda>":
            parameters = inspect.signature(candidate).parameters.values()
            if named := [(one.name, "") for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]:
                return [named]
    return [
        [(argument.name, str(argument.type)) for argument in schema.arguments if not argument.kwarg_only]
        for schema in schemas_of(name, function)
        if any("Tensor" in str(argument.type) for argument in (*schema.arguments, *schema.returns))
    ]
