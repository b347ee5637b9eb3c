"""Walk and copy nests of any objects, of any depth, with cycles and with parts that occur twice."""

from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from autotest._core.objects.iterators import is_iterator, read_ahead
from autotest._core.objects.parts import (
    ATOMS,
    Form,
    built,
    copy_of_buffer,
    empty_like,
    fill,
    form_of,
    has_methods,
    is_frozen,
    is_named_constant,
    named_parts,
    parts_of,
)

_NESTED = (Form.SEQUENCE, Form.MAPPING, Form.OBJECT, Form.ITERATOR)
LOOK_INSIDE: Any = object()


class Survey:
    """What some roots hold at one moment. A part that occurs twice is opened under its first path."""

    def __init__(
        self, roots: Mapping[str, Any], closures: bool = True, whole: Callable[[Any], bool] | None = None
    ) -> None:
        """Functions are opened only for `closures`, and nothing is for which `whole` is true."""
        self.found: dict[str, Any] = {}  # everything, by path
        self.leaves: dict[str, Any] = {}  # what has no parts, and tensors, which may have attributes
        self.parts: dict[int, dict[str, Any]] = {}  # of each node, by its id
        self.paths: dict[int, str] = {}  # the first path of all but numbers and strings, by id
        self.repeated: set[int] = set()  # the ids of nodes and buffers that occur twice
        waiting = list(roots.items())[::-1]
        while waiting:
            path, node = waiting.pop()
            self.found[path], kind = node, type(node)
            if kind in ATOMS:
                self.leaves[path] = node
                continue
            form, is_new = form_of(kind), id(node) not in self.paths
            if is_new:
                self.paths[id(node)] = path
            elif form is not Form.LEAF and not is_frozen(node):
                self.repeated.add(id(node))
            parts = None
            is_closed = (not closures and _is_code(node, form)) or (whole is not None and whole(node))
            if form is Form.LEAF or form is Form.BUFFER or is_closed:
                self.leaves[path] = node
                if is_new and isinstance(node, torch.Tensor) and vars(node):
                    parts = named_parts(node)
            elif is_new:
                parts = parts_of(node, form)
            if parts is not None:
                self.parts[id(node)] = parts
                waiting += [(path + step, part) for step, part in reversed(parts.items())]


def _is_code(node: Any, form: Form) -> bool:
    return form is Form.CALLABLE and not is_frozen(node)


class Copier:
    """Copies nests, so that what was one object, within a nest or across several, is one in the copies.

    `convert` is asked first about everything but numbers and strings. It gives the replacement, or
    `LOOK_INSIDE`. Functions, modules and objects that cannot be copied stay as they are.
    """

    def __init__(self, convert: Callable[[Any], Any], in_place: bool = False) -> None:
        self._convert, self._in_place = convert, in_place
        self.copies: dict[int, Any] = {}  # by the id of the original
        self.originals: dict[int, Any] = {}  # by the id of the copy
        self._alive: list[Any] = []  # so that no id is used again
        self._unfilled: deque[tuple[Any, Any]] = deque()

    def __call__(self, node: Any) -> Any:
        copy = self.start(node)
        while self._unfilled:
            fill(*self._unfilled.popleft(), self.start)
        return copy

    def start(self, node: Any) -> Any:
        """The copy, which may stay empty until `__call__` returns. So depth costs no recursion."""
        if type(node) in ATOMS:
            return node
        if id(node) not in self.copies:
            copy = self._convert(node)
            self.pair(node, self._begun(node) if copy is LOOK_INSIDE else copy)
        return self.copies[id(node)]

    def pair(self, node: Any, copy: Any) -> None:
        self._alive.append(node)
        self.copies[id(node)], self.originals[id(copy)] = copy, node

    def _begun(self, node: Any) -> Any:
        form = form_of(type(node))
        if form is Form.BUFFER:
            return node if self._in_place else copy_of_buffer(node)
        if form is not Form.LEAF and is_frozen(node):
            return built(node, self.start)
        if form not in _NESTED or (form is Form.OBJECT and not self._in_place and _cannot_be_copied(node)):
            return node
        copy = node if self._in_place else empty_like(node)
        self._unfilled.append((copy, node))
        return copy


def _cannot_be_copied(node: Any) -> bool:
    """A copy's `__del__` would close what the original still uses."""
    return hasattr(type(node), "__del__") or is_named_constant(node)


def with_iterators_read(roots: dict[str, Any], spared: Collection[int]) -> dict[str, Any]:
    """The roots with a `Replay` in place of each iterator.

    An object with methods keeps its own for them, and so do the nodes whose ids are `spared`.
    """

    def convert(node: Any) -> Any:
        if id(node) in spared:
            return node
        if not is_iterator(node):
            return node if form_of(type(node)) is Form.OBJECT and has_methods(type(node)) else LOOK_INSIDE
        replay = read_ahead(node)
        replay.items = [copier.start(item) for item in replay.items]
        return replay

    if not any(map(is_iterator, Survey(roots, closures=False).found.values())):
        return roots
    copier = Copier(convert, in_place=True)
    return copier(roots)


def with_atoms(survey: Survey, atoms: Mapping[str, Any]) -> Any:
    """The root of a survey, changed in place so that it has these numbers at their paths."""

    def again(node: Any) -> Any:
        path, parts = survey.paths.get(id(node), ""), survey.parts.get(id(node))
        if parts is None or isinstance(node, torch.Tensor):
            return node
        # Equal numbers are one object, so they are told apart by the order in which they are asked for.
        waiting: dict[int, deque[Any]] = {}
        for step, part in parts.items():
            waiting.setdefault(id(part), deque()).append(atoms.get(path + step, part))

        def convert(part: Any) -> Any:
            new = waiting[id(part)].popleft() if waiting.get(id(part)) else part
            return again(new) if is_frozen(new) else new

        if is_frozen(node):
            return built(node, convert)
        fill(node, node, convert, keys=False)
        return node

    for path, node in survey.found.items():
        if form_of(type(node)) in _NESTED and not is_frozen(node) and survey.paths[id(node)] == path:
            again(node)
    root = survey.found[""]
    return again(root) if is_frozen(root) else root
