"""Show the body what the reference returned and changed, with dual tensors in place of the reference's."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch

from autotest._core.objects.iterators import Replay
from autotest._core.objects.modules import ABSENT, SHARED, TARGETS_OWN, own_attributes, set_attribute
from autotest._core.objects.nests import LOOK_INSIDE, Copier, Survey
from autotest._core.objects.parts import (
    ATOMS,
    Form,
    attributes_of,
    copy_of_buffer,
    empty_like,
    fill,
    form_of,
    is_frozen,
    overwrite_buffer,
)
from autotest._core.objects.tree import Box
from autotest._program.invocation import Invocation
from autotest._proxy.calls.iterators import Items, Unending
from autotest._proxy.calls.objects import DualObject
from autotest._proxy.calls.scope import Scope
from autotest._proxy.tensors.running import UsageError
from autotest._proxy.tensors.values import Pair
from autotest._proxy.user_code.changes import Changes, is_one_sided_tensor
from autotest._proxy.user_code.given import Given
from autotest._proxy.user_code.matching import can_be_compared, is_handle
from autotest._proxy.user_code.module_state import all_attributes


def _is_data(node: Any, form: Form) -> bool:
    """Whether the body can have the reference's own, as it does nothing that the target must do too."""
    if form is Form.OBJECT:
        return dataclasses.is_dataclass(node) or isinstance(node, SimpleNamespace | slice)
    if form is Form.LEAF:
        is_active = callable(node) or (is_handle(node) and not isinstance(node, torch.device))
        return not is_active and can_be_compared(node)
    return form not in (Form.MODULE, Form.CALLABLE)


class WriteBack:
    """Turns the reference's objects from one call into those that the body gets."""

    def __init__(self, case: Scope, given: Given, ours: Invocation, known: Mapping[int, Pair]) -> None:
        """`known` has the dual objects that the call was given, by the id of their reference."""
        self._case, self._given, self._ours, self._known = case, given, ours, known
        self._copier, self._in_result = Copier(self._convert), True
        self._unattributed: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.pairs: dict[int, DualObject] = {}  # the new ones, by the id of their reference
        self.endless: list[tuple[Replay, DualObject]] = []  # with the dual object for what was not read

    def result(self, result: Any) -> Any:
        return self._copier(result)

    def _original(self, node: Any) -> Any:
        """The body's own container, module or iterator, for the reference's copy of it."""
        kept = self._ours.copier.originals.get(id(node))
        return None if kept is None else self._given.original(kept.content if type(kept) is Box else kept)

    def _convert(self, node: Any) -> Any:
        if is_one_sided_tensor(node):
            value = self._case.recorder.by_reference.get(id(node))
            if value is None or value.reference is not node:
                return node
            handle = self._case.handle(value)
            if value not in self._given.tensors and vars(node):
                self._unattributed.append((handle, node))
            return handle
        if isinstance(node, torch.Tensor):
            return node
        if id(node) in self._known:
            return self._known[id(node)]
        form = form_of(type(node))
        if not is_frozen(node) and (original := self._original(node)) is not None:
            return original
        if isinstance(node, Replay):
            items = [self._copier.start(item) for item in node.items]
            if node.rest is None:
                return Items(items)
            self.endless.append((node, DualObject(node.rest, None, stateful=True)))
            return Unending(items, self.endless[-1][1])
        if _is_data(node, form) or (form is Form.OBJECT and not self._in_result):
            return LOOK_INSIDE
        return self.pairs.setdefault(id(node), DualObject(node, None, stateful=True))

    def changes(self, changes: Changes, name: str) -> None:
        """Change the body's containers as the reference changed its copies. The end of the case undoes it."""
        self._in_result = False
        for node in (changes.written | changes.refilled).values():
            original = self._original(node)
            if isinstance(node, torch.Tensor):
                value = self._case.recorder.by_reference.get(id(node))
                if (
                    id(node) in changes.refilled
                    and value
                    and (own := self._given.tensors.get(value)) is not None
                ):
                    self._unattributed.append((own, node))
            elif original is node:
                if not all(step.startswith("._") for step in changes.changed_parts(node)):
                    raise UsageError(
                        f"{name} changed{changes.before.paths[id(node)]}, which cannot be copied, "
                        "as it is a module-level constant or has a __del__; pass an object made in the body"
                    )
            elif original is not None and not isinstance(node, torch.nn.Module):
                self._overwrite(original, node)
        self._copier(None)
        while self._unattributed:
            handle, tensor = self._unattributed.pop()
            self._set_attributes(handle, self._copier(attributes_of(tensor)))

    def _overwrite(self, original: Any, node: Any) -> None:
        if isinstance(node, Replay):
            self._case.iterators.advance(original, node.position)
        elif form_of(type(node)) is Form.BUFFER:
            self._case.undo.callback(overwrite_buffer, original, copy_of_buffer(original))
            overwrite_buffer(original, node)
        elif form_of(type(original)) is form_of(type(node)):  # a view of a dict was passed as a list
            before = empty_like(original)
            fill(before, original, _same)
            self._case.undo.callback(fill, original, before, _same)
            fill(original, node, self._copier.start)

    def _set_attributes(self, tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
        self._case.undo.callback(_replace_attributes, tensor, attributes_of(tensor))
        _replace_attributes(tensor, attributes)

    def modules(self, ours: Changes, theirs: Changes | None, their_modules: list[torch.nn.Module]) -> None:
        """What `forward` stored in its module, which was a copy, is there for the body and the next call."""
        for at, (_, built) in enumerate(self._ours.modules):
            module, twin = self._original(built), their_modules[at] if theirs else None
            mine, other = all_attributes(built), all_attributes(twin) if twin else {}
            touched = _touched(built, ours)
            their_touched = _touched(twin, theirs) if twin and theirs else []
            if not (touched or their_touched or _replaced_tensors(built, ours)):
                continue
            self._case.undo.callback(_restorer(module))
            own = vars(module)[TARGETS_OWN] = dict(vars(module).get(TARGETS_OWN, {}))
            is_related = isinstance(built, type(twin)) or isinstance(twin, type(built))
            for name in dict.fromkeys([*touched, *their_touched]):
                is_compared = is_related or not name.rpartition(".")[2].startswith("_")
                is_shared = is_compared and name in touched and (name in mine) == (name in other)
                is_shared = is_shared and self._is_dual_throughout(mine.get(name), other.get(name))
                own[name] = SHARED if is_shared or twin is None else other.get(name, ABSENT)
                if name in touched:
                    now = mine.get(name, ABSENT)
                    set_attribute(
                        module, name, self._copier(now) if own[name] is SHARED and name in mine else now
                    )
            for name, tensor in _replaced_tensors(built, ours).items():
                owner, _, key = name.rpartition(".")
                module.get_submodule(owner)._buffers[key] = self._copier(tensor)

    def _is_dual_throughout(self, node: Any, theirs: Any) -> bool:
        """Whether the body's version of an attribute can stand for the target's."""
        survey, known = Survey({"": node}, closures=False), self._case.recorder.by_reference
        return not any(map(is_handle, Survey({"": theirs}, closures=False).leaves.values())) and all(
            id(leaf) in known if isinstance(leaf, torch.Tensor) else _is_data(leaf, form_of(type(leaf)))
            for leaf in survey.leaves.values()
        )


def _same(node: Any) -> Any:
    return node


def _replace_attributes(tensor: torch.Tensor, attributes: Mapping[str, Any]) -> None:
    for name in attributes_of(tensor):
        del vars(tensor)[name]
    vars(tensor).update(attributes)


def _touched(module: torch.nn.Module, changes: Changes) -> list[str]:
    """The full names of the attributes that a side has set, deleted or changed within."""
    changed, names = changes.written.keys() | changes.refilled.keys(), []
    for prefix, part in module.named_modules(remove_duplicate=False) if changed else ():
        tensors = {*part._parameters, *part._buffers, *part._modules}
        found = [
            step[1:] for step in changes.changed_parts(part) if step[0] == "." and step[1:] not in tensors
        ]
        for name, value in own_attributes(part).items():
            if type(value) not in ATOMS and changed & Survey({"": value}, closures=False).paths.keys():
                found.append(name)
        names += [f"{prefix}.{name}".lstrip(".") for name in found]
    return names


def _replaced_tensors(module: torch.nn.Module, changes: Changes) -> dict[str, Any]:
    """Buffers that are new or have another shape, as a cache that grows."""
    return {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, part in module.named_modules(remove_duplicate=False)
        if id(part) in changes.refilled
        for name, buffer in part._buffers.items()
        if f".{name}" in changes.changed_parts(part)
    }


def _restorer(module: torch.nn.Module) -> Callable[[], None]:
    def restore(saved: list[tuple[torch.nn.Module, dict[str, Any]]]) -> None:
        for part, attributes in saved:
            vars(part).clear()
            vars(part).update(attributes)

    return functools.partial(
        restore, [(p, {**vars(p), "_buffers": dict(p._buffers)}) for p in module.modules()]
    )
