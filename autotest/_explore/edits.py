"""The ways to change one argument of a sample that is no tensor, or to give or omit an optional one."""

import inspect
from dataclasses import dataclass
from functools import cache
from typing import Any

from autotest._catalog.opinfo import is_module
from autotest._explore.parameters import ParameterRole, role_of, schemas_of
from autotest._explore.samples import Sample

OMITTED: Any = object()
# These are about memory and devices, or promise something about the elements.
_LEFT_ALONE = frozenset(
    (
        *("requires_grad", "pin_memory", "non_blocking", "device", "layout", "out", "generator", "implicit"),
        *("assume_unique", "check_errors", "unsafe", "sparse", "sparse_grad", "hermitian", "is_causal"),
        *("scales", "scales_d", "scales_h", "scales_w"),  # a kernel reads past its input if they do not fit
    )
)

_IGNORED = "ignore_index"


@dataclass(frozen=True)
class Edit:
    """One argument of a sample, with the other values that it may take."""

    where: int | str  # a leaf's position, or a keyword
    options: tuple[Any, ...]


def _other_values(sample: Sample, name: str, value: Any, ndim: int) -> tuple[Any, ...]:
    """Values near `value` that the parameter is known to take, by its role or from the op's other samples."""
    if isinstance(value, bool):
        return (not value,)
    role, known = role_of(sample.info, name), sample.numbers.get(name, set())
    if isinstance(value, float):
        if role is ParameterRole.OPERAND and value:
            return value / 2, -value
        # Half of a probability, a rate or an epsilon is one too, but its negative is not.
        return (value / 2,) if value > 0 else ()
    if not isinstance(value, int):
        return ()
    neighbours: list[float] = [value - 1, value + 1]
    if role is ParameterRole.DIMENSION:  # first the same one, counted from the other end
        mirrored = [value - ndim if value >= 0 else value + ndim] if -ndim <= value < ndim else []
        options = [number for number in (*mirrored, *neighbours) if -ndim <= number < ndim or number in known]
    elif role is ParameterRole.OPERAND:
        options = neighbours
    elif role is ParameterRole.COUNT:  # 0 and -1 often mean something else, such as "infer it"
        options = [number for number in neighbours if (number > 0 and value >= 0) or number in known]
    else:
        options = sorted(known - {value}, key=lambda each: (abs(each - value), each))[:2]
    return tuple(dict.fromkeys(options))


@cache
def _optional_parameters(name: str, function: Any) -> dict[str, Any]:
    """The optional parameters with their defaults, from the signature or else from the ATen schemas."""
    if inspect.isfunction(function) and function.__name__ != "<lambda>":
        parameters = inspect.signature(function).parameters.values()
        return {
            parameter.name: parameter.default
            for parameter in parameters
            if parameter.default is not parameter.empty
        }
    arguments = (argument for schema in schemas_of(name, function) for argument in schema.arguments)
    return {argument.name: argument.default_value for argument in arguments if argument.has_default_value()}


def _optional(sample: Sample) -> dict[str, Any]:
    return {} if is_module(sample.info) else _optional_parameters(sample.info.name, sample.info.op)


def telling_numbers(sample: Sample, leaves: list[Any]) -> list[float]:
    """The call's own numbers, given or default, the largest first. Elements that equal one, as a bound or a
    label to ignore, often take a path of their own."""
    defaults = [default for name, default in _optional(sample).items() if name not in sample.arguments[1]]
    numbers = {value for value in (*leaves, *defaults) if type(value) in (int, float) and abs(value) < 2**31}
    return sorted(numbers, key=lambda each: (-abs(each), each))


def labels_to_ignore(sample: Sample, leaves: list[Any]) -> set[int]:
    """The only numbers outside its range that a tensor of indices may hold."""
    given = [leaves[at] for at, name in sample.parameters.items() if name == _IGNORED]
    return set(given or [default for name, default in _optional(sample).items() if name == _IGNORED])


def edits_of(sample: Sample) -> list[Edit]:
    ndim, keywords = next((tensor.ndim for tensor in sample.tensors.values()), 0), sample.arguments[1]
    edits = [
        Edit(at, _other_values(sample, name, sample.leaves[at], ndim))
        for at, name in sample.parameters.items()
        if name not in _LEFT_ALONE and not (sample.is_trusted and type(sample.leaves[at]) is int)
    ]
    for name, default in _optional(sample).items():
        if name in keywords and name not in _LEFT_ALONE:
            edits.append(Edit(name, (OMITTED,)))
        elif name not in _LEFT_ALONE and not (sample.is_trusted and type(default) is int):
            others = (0, -1) if name == "dim" else _other_values(sample, name, default, ndim)
            edits.append(Edit(name, others))
    return [edit for edit in edits if edit.options]
