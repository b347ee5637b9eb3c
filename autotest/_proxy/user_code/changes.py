"""Find what one side's run did to its containers and objects, by looking at them before and after it."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import torch

from autotest._core.objects.iterators import Replay
from autotest._core.objects.nests import Survey
from autotest._core.objects.parts import ATOMS, Form, contents, copy_of_buffer, form_of, named_parts, parts_of

_MISSING = object()


def _mark(node: Any) -> Any:
    """What changes when something without parts is written to."""
    if isinstance(node, torch.Tensor):
        return 0 if node.is_inference() else node._version
    return node.position if isinstance(node, Replay) else contents(copy_of_buffer(node))


def _is_as_it_was(now: Any, was: Any) -> bool:
    """A float that was computed again counts as new, since the other side may round it differently."""
    return now is was or (type(now) is type(was) and type(now) in (int, str, bytes) and now == was)


class Changes:
    """Surveys some objects when it is made, and again in `look_again`."""

    def __init__(self, roots: Mapping[str, Any], closures: bool = False, whole: Collection[int] = ()) -> None:
        """The objects whose ids are in `whole` are not opened."""
        self.roots = dict(roots)
        self._survey = functools.partial(
            Survey, self.roots, closures, (lambda x: id(x) in whole) if whole else None
        )
        self.before = self.after = self._survey()
        self._nodes = {id(node): node for node in self.before.found.values() if type(node) not in ATOMS}
        self._marks = {
            key: _mark(node)
            for key, node in self._nodes.items()
            if form_of(type(node)) in (Form.BUFFER, Form.ITERATOR) or is_one_sided_tensor(node)
        }
        self.written: dict[
            int, Any
        ] = {}  # by id: arrays, sets and tensors with other elements, iterators read
        self.refilled: dict[int, Any] = {}  # by id: what has other items or attributes than before

    def look_again(self) -> None:
        self.after = self._survey()
        self.written = {
            key: self._nodes[key] for key, was in self._marks.items() if _mark(self._nodes[key]) != was
        }
        self.refilled = {key: node for key, node in self._nodes.items() if self.changed_parts(node)}

    def changed_parts(self, node: Any) -> list[str]:
        """The node's own parts that were replaced, added or removed."""
        was, now = self.before.parts.get(id(node), {}), self.after.parts.get(id(node))
        if now is None and is_one_sided_tensor(node):
            now = named_parts(node)
        elif now is None:
            now = parts_of(node, form_of(type(node))) if id(node) in self.before.parts else {}
        changed = [at for at in was | now if not _is_as_it_was(now.get(at, _MISSING), was.get(at, _MISSING))]
        return changed or ([] if list(was) == list(now) else list(now))  # as after `move_to_end`

    def is_touched(self, path: str) -> bool:
        now, was = self.after.found.get(path, _MISSING), self.before.found.get(path, _MISSING)
        return not _is_as_it_was(now, was) or id(now) in self.written or id(now) in self.refilled


def is_one_sided_tensor(node: Any) -> bool:
    """A torch tensor that is not dual. A closure may hold a dual one, which no side can use."""
    return isinstance(node, torch.Tensor) and not hasattr(type(node), "_bind")
