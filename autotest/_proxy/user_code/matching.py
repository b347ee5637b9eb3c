"""Lay what the two sides returned or left behind next to each other.

This pairs their tensors and numbers, which the oracle judges, and compares all else at once. It also decides
what may differ between two sound sides: addresses, handles, and the private state of two implementations.
"""

import inspect
import io
import pickle
import re
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from types import FunctionType
from typing import Any

import numpy as np
import torch

from autotest._core.device_types import is_device_type
from autotest._core.objects.iterators import Replay
from autotest._core.objects.nests import Survey
from autotest._core.objects.parts import (
    ATOMS,
    Form,
    contents,
    form_of,
    has_methods,
    is_compared_by_identity,
    looks_like_address,
    named_parts,
    parts_of,
    plain_class,
)
from autotest._oracle.tensors.results import is_number, place_name

# Their objects stand for something that each side has of its own, and hold no result.
_HANDLES = (
    "_thread", "threading", "logging", "weakref", "uuid", "contextlib", "torch.distributed",
    "torch._C._distributed", "torch.utils.hooks", "torch.autograd", "torch.amp",
)  # fmt: skip
_TORCHS_HANDLES = (torch.Generator, torch.device, torch.Stream, torch.Event, torch.autograd.graph.Node)
_HEX_ADDRESS = re.compile(r"\b0x[0-9a-f]{7,16}\b")
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200


def is_handle(thing: Any) -> bool:
    kind = type(thing)
    if isinstance(thing, torch.Tensor):
        return False
    is_file = isinstance(thing, io.IOBase) and form_of(kind) is Form.LEAF
    module = str(kind.__module__)
    is_for_a_device = module.startswith("torch.") and is_device_type(module.split(".")[1])
    is_torchs = is_for_a_device or isinstance(thing, _TORCHS_HANDLES)
    return kind is object or is_file or is_torchs or module.startswith(_HANDLES)


def _pickled(thing: Any) -> bytes | None:
    try:
        return pickle.dumps(thing)
    except Exception:  # any error means that it has no pickle
        return None


def _has_equality(thing: Any) -> bool:
    if isinstance(thing, set | frozenset | tuple):
        return all(_has_equality(item) or isinstance(item, type | torch.dtype) for item in thing)
    is_value = not is_compared_by_identity(thing) and not isinstance(thing, torch.Tensor)
    return thing is None or is_value or form_of(type(thing)) is Form.BUFFER or isinstance(thing, Enum)


def can_be_compared(leaf: Any) -> bool:
    """Whether `are_equal` can judge this object, which has no parts and is no tensor."""
    if isinstance(leaf, set | frozenset):
        return _has_equality(leaf)
    return _has_equality(leaf) or is_handle(leaf) or inspect.ismodule(leaf) or _pickled(leaf) is not None


def are_equal(due: Any, got: Any) -> bool:
    if isinstance(due, str) and isinstance(got, str):
        return _HEX_ADDRESS.sub("", due) == _HEX_ADDRESS.sub("", got)
    if isinstance(due, torch.dtype):  # another framework has dtypes of its own
        return str(due).rpartition(".")[2] == str(got).rpartition(".")[2]
    if isinstance(due, set | frozenset) and isinstance(got, set | frozenset):
        named = [{each for each in side if not looks_like_address(each)} for side in (due, got)]
        return len(due) == len(got) and named[0] == named[1]
    if type(due) is not type(got):
        return False
    if form_of(type(due)) is Form.BUFFER:
        return bool(contents(due) == contents(got))
    if is_handle(due) and (isinstance(due, torch.device) or not _has_equality(due) or hasattr(due, "hex")):
        return True
    if not _has_equality(due):
        return _pickled(due) == _pickled(got) is not None
    return bool(np.all(due == got)) or (is_number(due) and due != due and got != got)


def outline(node: Any) -> str:
    if isinstance(node, torch.Tensor):
        return f"tensor{tuple(node.shape)}"
    if form_of(type(node)) in (Form.LEAF, Form.BUFFER):
        return _brief.repr(node)
    return "an iterator" if isinstance(node, Replay) else f"an instance of {plain_class(node).__name__}"


def _names(steps: Any) -> str:
    return _brief.repr([step.removeprefix(".") if step[0] == "." else step[1:-1] for step in steps]).replace(
        '"', ""
    )


@dataclass
class Mismatch:
    """A difference between the sides that is not in a tensor's or a number's value."""

    kind: str
    path: str  # where a script has to look
    message: str


@dataclass
class Matching:
    """Compares the target's objects, as they are, with a survey of the reference's."""

    ours: Survey
    is_tensor: Callable[[Any], bool]  # of the target
    # For what was there before the call: whether either side touched a path. The rest is not compared again.
    is_touched: Callable[[str], bool] | None = None
    whole: Mapping[int, Any] = field(default_factory=dict)  # by id, objects that must meet this very one
    any_class: bool = False  # the user has paired two classes, so those of their results may differ too
    is_state: bool = False  # of dual objects, whose sides may share something, such as a log
    leaves: list[tuple[str, Any, Any]] = field(default_factory=list)  # tensors and numbers, after their path
    partners: dict[int, Any] = field(default_factory=dict)  # the target's objects, by the id of ours
    mismatches: list[Mismatch] = field(default_factory=list)
    other_code: dict[int, str] = field(default_factory=dict)  # callables that only a call can compare, by id

    def match(self, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> "Matching":
        waiting = [(path, ours[path], theirs.get(path), False) for path in reversed(list(ours))]
        seen: set[tuple[int, int]] = set()
        while waiting:
            path, due, got, in_object = waiting.pop()
            if due is got and (self.is_state or ".__closure__[" in path):
                continue  # something that both sides share
            form = form_of(type(due))
            if type(due) not in ATOMS:
                self.partners.setdefault(id(due), got)
            if isinstance(due, torch.Tensor) and self.is_tensor(got):
                self.leaves.append((path, due, got))
            elif id(due) in self.whole or id(due) not in self.ours.parts or isinstance(due, torch.Tensor):
                self._leaf(path, due, got, in_object)
                continue
            if (id(due), id(got)) not in seen:
                seen.add((id(due), id(got)))
                in_object |= form in (Form.OBJECT, Form.MODULE)
                inner = self._inside(path, due, got, form, in_object)
                waiting += [(path + step, *pair, in_object) for step, pair in reversed(inner.items())]
        return self

    def _differ(self, kind: str, path: str, expected: str, actual: str, at: str | None = None) -> None:
        if self.is_touched is None or self.is_touched(path if at is None else at):
            message = f"{place_name(path)}: expected {expected}, actual {actual}"
            self.mismatches.append(Mismatch(kind, path if at is None else at, message))

    def _leaf(self, path: str, due: Any, got: Any, in_object: bool) -> None:
        if id(due) in self.whole:
            if got is not self.whole[id(due)]:
                self._differ("value", path, "the object itself", outline(got))
        elif is_number(due) and is_number(got):
            self.leaves.append((path, due, got))
        elif due is got or (in_object and _describes_the_target(due, got)):
            return
        elif isinstance(due, torch.Tensor) or self.is_tensor(got):
            self._differ("value", path, outline(due), outline(got))
        elif callable(due) and callable(got):
            self.other_code[id(due)] = path
        elif not (are_equal(due, got) if can_be_compared(due) else type(due) is type(got)):
            self._differ("value", path, outline(due), outline(got))

    def _inside(
        self, path: str, due: Any, got: Any, form: Form, in_object: bool
    ) -> dict[str, tuple[Any, Any]]:
        """The pairs of their parts."""
        ours, their_form = self.ours.parts.get(id(due), {}), form_of(type(got))
        if isinstance(due, torch.Tensor):
            if isinstance(got, torch.Tensor):
                return self._attributes(path, ours, named_parts(got))
            theirs = {step: getattr(got, step[1:]) for step in ours if hasattr(got, step[1:])}
            return self._attributes(path, ours, theirs)
        if form is Form.CALLABLE and callable(got):
            return self._closures(path, due, got, ours)
        if form in (Form.OBJECT, Form.MODULE) and their_form in (Form.OBJECT, Form.MODULE):
            return self._objects(path, due, got, ours, parts_of(got, their_form))
        # A generator on one side and a list on the other give the body the same.
        if form is not their_form and {form, their_form} != {Form.SEQUENCE, Form.ITERATOR}:
            if not (in_object and _describes_the_target(due, got)):
                self._differ("shape" if ours else "value", path, outline(due), outline(got))
            return {}
        theirs = parts_of(got, their_form)
        if (
            isinstance(due, Replay)
            and isinstance(got, Replay)
            and due.is_argument
            and due.position != got.position
        ):
            self._differ("value", path, f"{due.position} items to be read", f"{got.position}")
        if hasattr(due, "_fields") and hasattr(got, "_fields") and due._fields != got._fields:
            self._differ("shape", path, f"the fields {due._fields}", f"{got._fields}")
        if ours.keys() != theirs.keys() and not (in_object and _describes_the_target(due, got)):
            if form is Form.MAPPING or any(step[0] == "." for step in (*ours, *theirs)):
                self._differ("shape", path, f"the entries {_names(ours)}", _names(theirs))
            else:
                self._differ("shape", path, f"{len(ours)} items", f"{len(theirs)}")
            return {}
        return {step: (part, theirs[step]) for step, part in ours.items() if step in theirs}

    def _attributes(
        self, path: str, ours: dict[str, Any], theirs: dict[str, Any]
    ) -> dict[str, tuple[Any, Any]]:
        """Either side may keep private attributes that the other lacks, and the target a mesh or the like."""
        for step in ours:
            if step not in theirs and not step.startswith("._"):
                self._differ("shape", path, f"the attribute {step[1:]}", "none", at=path + step)
        for step, part in theirs.items():
            is_extra = (
                step not in ours and not step.startswith("._") and not _describes_the_target(None, part)
            )
            if is_extra and (self.is_touched is None or self.is_touched(path + step)):
                self._differ("shape", path, f"no attribute {step[1:]}", outline(part))
        return {step: (part, theirs[step]) for step, part in ours.items() if step in theirs}

    def _objects(
        self, path: str, due: Any, got: Any, ours: dict[str, Any], theirs: dict[str, Any]
    ) -> dict[str, tuple[Any, Any]]:
        kind, other = plain_class(due), plain_class(got)
        if kind.__name__ == other.__name__:
            # A cached property is an attribute only on a side that has used it.
            return self._attributes(path, *(_without_cached(kind, side) for side in (ours, theirs)))
        if not (self.any_class or (has_methods(kind) and has_methods(other))):
            self._differ("value", path, outline(due), outline(got))
            return {}
        # Two implementations of one thing. They share their public attributes, and what they inherit.
        related = issubclass(kind, other) or issubclass(other, kind)
        for step, part in ours.items():
            is_missing = step not in theirs and not step.startswith("._") and not hasattr(other, step[1:])
            held = Survey({"": part}, closures=False).leaves.values() if is_missing else ()
            if is_missing and (self.is_touched is not None or any(map(torch.is_tensor, held))):
                self._differ("shape", path, f"the attribute {step[1:]}", "none", at=path + step)
        common = (step for step in ours if step in theirs and (related or not step.startswith("._")))
        return {step: (ours[step], theirs[step]) for step in common}

    def _closures(self, path: str, due: Any, got: Any, ours: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
        """Two different functions have in common the variables that they call by the same name."""
        theirs = parts_of(got, Form.CALLABLE) if type(due) is type(got) else {}
        if type(due) is not type(got) or getattr(due, "__code__", None) != getattr(got, "__code__", None):
            self.other_code[id(due)] = path
            if isinstance(due, FunctionType) and isinstance(got, FunctionType):
                names, cells = got.__code__.co_freevars, ".__closure__[{}].cell_contents"
                moved = {
                    cells.format(at): cells.format(names.index(name))
                    for at, name in enumerate(due.__code__.co_freevars)
                    if name in names
                }
                kept = {step: part for step, part in theirs.items() if not step.startswith(".__")}
                if due.__code__.co_varnames == got.__code__.co_varnames:
                    kept |= {step: part for step, part in theirs.items() if "defaults" in step}
                theirs = kept | {step: theirs[there] for step, there in moved.items() if there in theirs}
        return {step: (part, theirs[step]) for step, part in ours.items() if step in theirs}


def _without_cached(kind: type, parts: dict[str, Any]) -> dict[str, Any]:
    return {
        step: part
        for step, part in parts.items()
        if type(getattr(kind, step[1:], None)).__name__ != "cached_property"
    }


def _describes_the_target(due: Any, got: Any) -> bool:
    """Whether the target has a handle where the reference has nothing, such as a tensor's mesh."""
    is_nothing = due is None or (isinstance(due, tuple | list) and not due)
    held = got if isinstance(got, tuple | list) and got else [got]
    return is_nothing and all(is_handle(part) and type(part) is not object for part in held)
