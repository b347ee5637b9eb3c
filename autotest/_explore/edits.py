"""The ways to change one argument of a sample that is no tensor, or to give or omit an optional one."""

import inspect
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from autotest._catalog.opinfo import is_module
from autotest._explore.samples import Sample

OMITTED: Any = object()
# These are about memory and devices, or promise something about the elements.
_LEFT_ALONE = frozenset(
    (
        *("requires_grad", "pin_memory", "non_blocking", "device", "layout", "out", "generator", "implicit"),
        *("assume_unique", "check_errors", "unsafe", "sparse", "sparse_grad", "hermitian", "is_causal"),
    )
)


@dataclass(frozen=True)
class Edit:
    where: int | str  # a leaf's position, or a keyword
    options: tuple[Any, ...]


def _other_values(value: Any, ndim: int) -> tuple[Any, ...]:
    if isinstance(value, bool):
        return (not value,)
    if isinstance(value, int):
        # The same dimension counted from the other end, if it is one; then its neighbours.
        mirrored = [value - ndim if value >= 0 else value + ndim] if -ndim <= value < ndim else []
        return tuple(dict.fromkeys([*mirrored, value - 1, value + 1]))
    return (value / 2, -value) if isinstance(value, float) and value else ()


@cache
def _optional_parameters(name: str, function: Any) -> dict[str, Any]:
    """With their defaults, from the signature or else from the ATen op's schemas."""
    if inspect.isfunction(function) and function.__name__ != "<lambda>":
        parameters = inspect.signature(function).parameters.values()
        return {each.name: each.default for each in parameters if each.default is not each.empty}
    packet = getattr(torch.ops.aten, name.removeprefix("nn.functional.").replace(".", "_"), None)
    schemas = [getattr(packet, overload)._schema for overload in packet.overloads()] if packet else []
    arguments = (argument for schema in schemas for argument in schema.arguments)
    return {each.name: each.default_value for each in arguments if each.has_default_value()}


def _optional(sample: Sample) -> dict[str, Any]:
    return {} if is_module(sample.info) else _optional_parameters(sample.info.name, sample.info.op)


def telling_numbers(sample: Sample, leaves: list[Any]) -> list[float]:
    """The call's own numbers, given or default, the largest first. Elements that equal one, as a bound or a
    label to ignore, often take a path of their own."""
    defaults = [each for name, each in _optional(sample).items() if name not in sample.arguments[1]]
    numbers = {each for each in (*leaves, *defaults) if type(each) in (int, float) and abs(each) < 2**31}
    return sorted(numbers, key=lambda each: (-abs(each), each))


def edits_of(sample: Sample) -> list[Edit]:
    ndim, keywords = next(iter(sample.tensors.values())).ndim, sample.arguments[1]
    fixed = tuple(f"[1][{name!r}]" for name in _LEFT_ALONE)
    edits = [
        Edit(at, _other_values(leaf, ndim))
        for at, (path, leaf) in enumerate(zip(sample.paths, sample.leaves, strict=True))
        if not path.startswith(fixed) and not (sample.is_trusted and type(leaf) is int)
    ]
    for name, default in _optional(sample).items():
        if name in keywords and name not in _LEFT_ALONE:
            edits.append(Edit(name, (OMITTED,)))
        elif name not in _LEFT_ALONE:
            edits.append(Edit(name, (0, -1) if name == "dim" else _other_values(default, 0)))
    return [edit for edit in edits if edit.options]
