"""The arguments that the body gives to the user's code, copied for the step."""

from collections.abc import Callable, KeysView
from typing import Any

import torch

from autotest._core.objects.iterators import Replay, is_iterator
from autotest._core.objects.modules import ModuleState
from autotest._core.objects.nests import LOOK_INSIDE, Copier, Survey
from autotest._core.objects.parts import (
    BY_POSITION,
    Form,
    attributes_of,
    form_of,
    is_literal,
    looks_like_address,
)
from autotest._core.objects.tree import Box
from autotest._draw.generators import Generator, resolve
from autotest._program.steps import Var
from autotest._proxy.calls.scope import Scope
from autotest._proxy.tensors.values import Pair, Value
from autotest._proxy.user_code.module_state import module_state

_DEEPEST = 200  # characters of a path, beyond which recursion might not reach


class Given:
    """A copy of the arguments, with a `Value` for each tensor. The step keeps it, and no side changes it."""

    def __init__(self, case: Scope, args: Any, kwargs: dict[str, Any]) -> None:
        self._case = case
        self.tensors: dict[Value, torch.Tensor | None] = {}  # each input, and the body's own object for it
        self.pairs: list[Pair] = []
        self.generators: list[torch.Generator] = []
        self.has_modules = False
        self._copier = Copier(self._convert)
        self.arguments = self._copier((tuple(args), kwargs))
        self.attributes: dict[Value, dict[str, Any]] = {}
        while more := [(v, tensor) for v, tensor in self.tensors.items() if v not in self.attributes]:
            for value, tensor in more:  # an attribute may hold further tensors
                self.attributes[value] = self._copier(attributes_of(tensor)) if tensor is not None else {}

    def _convert(self, node: Any) -> Any:
        if isinstance(node, torch.Tensor):
            value = self._case.in_use(node)
            self.tensors.setdefault(value, node)
            return value
        if isinstance(node, Value):
            self.tensors.setdefault(node, None)
        elif isinstance(node, torch.Generator):
            self.generators.append(node)
        elif isinstance(node, Pair):
            self.pairs.append(node)
        elif isinstance(node, Generator):
            return self._copier.start(resolve(node))
        elif isinstance(node, torch.nn.Module):
            self.has_modules = True
            return self._copier.start(module_state(node))
        elif is_iterator(node) and not (isinstance(node, KeysView) and all(map(is_literal, node))):
            return self._copier.start(self._case.iterators.take(node))
        return LOOK_INSIDE

    def original(self, node: Any) -> Any:
        """The body's own object, for a container, module or iterator of the copy. Else None."""
        original = self._copier.originals.get(id(node))
        return resolve(original) if isinstance(original, Generator) else original

    def for_step(self) -> tuple[tuple[Any, ...], dict[str, Any], dict[Var, Box], dict[int, Var]]:
        """The step's `args`, `kwargs`, `attributes` and `ids`. All inputs must have their layouts by now."""
        named = Copier(lambda node: node.placed if isinstance(node, Value) else LOOK_INSIDE, in_place=True)
        args, kwargs = named(self.arguments)
        attributes = {
            value.placed: named(attributes) for value, attributes in self.attributes.items() if attributes
        }
        whole = Survey({"args": args, "kwargs": kwargs, "": list(attributes.values())}, closures=False)
        keys = {
            key
            for node in whole.found.values()
            if isinstance(node, dict)
            for key in node
            if looks_like_address(key)
        }
        ids = {
            id(held): value.placed
            for value, tensor in self.tensors.items()
            for held in (tensor, value.reference)
            if id(held) in keys
        }
        return (
            tuple(boxed(argument, whole.repeated) for argument in args),
            {name: boxed(argument, whole.repeated) for name, argument in kwargs.items()},
            {var: boxed(held, always=True) for var, held in attributes.items()},
            ids,
        )


def boxed(node: Any, repeated: set[int] | None = None, always: bool = False) -> Any:
    """The node in a `Box`, unless the functions of `tree.py` can walk it as it is."""
    if form_of(type(node)) is Form.LEAF:
        return node
    survey = Survey({"": node}, closures=False)
    variables = {path: leaf for path, leaf in survey.leaves.items() if isinstance(leaf, Var)}
    is_plain: Callable[[Any], bool] = (
        _is_plain_nest if variables else lambda each: not isinstance(each, Replay)
    )
    needs_box = (
        always
        or bool(survey.repeated or (repeated and repeated.intersection(survey.paths)))
        or any(len(path) > _DEEPEST or BY_POSITION in path for path in survey.found)
        or not all(is_plain(part) for part in survey.found.values() if id(part) in survey.parts)
    )
    return Box(node, variables) if needs_box else node


def _is_plain_nest(node: Any) -> bool:
    if type(node) is ModuleState:
        return all(isinstance(value, Var) for value in node.values())
    return type(node) in (list, dict, slice) or (isinstance(node, tuple) and not attributes_of(node))
