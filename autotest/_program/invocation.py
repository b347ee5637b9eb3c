"""One run of the user's code, on arguments of its own. No run sees what another has done to them."""

from collections.abc import Callable
from typing import Any

import torch

from autotest._core.objects.modules import ModuleState, holding, own_attributes, with_tensors
from autotest._core.objects.nests import LOOK_INSIDE, Copier, Survey, with_iterators_read
from autotest._core.objects.parts import Form, fill, form_of
from autotest._core.objects.tree import Box
from autotest._program.steps import Call, Var

REMOVED = " what was"  # starts the path of a container that the call took out of its arguments


def opened(tensor: Callable[[Var], Any], other: Callable[[Any], Any] = lambda _: LOOK_INSIDE) -> Copier:
    """Copies a step's arguments, with a tensor for each variable. `other` is asked about all else."""

    def convert(node: Any) -> Any:
        if isinstance(node, Var):
            return tensor(node)
        return copier.start(node.content) if type(node) is Box else other(node)

    copier = Copier(convert)
    return copier


def _constant(node: Any) -> Any:
    """A plain tensor among a module's attributes, which `forward` may write to."""
    if isinstance(node, torch.Tensor):
        return node.clone() if type(node) is torch.Tensor and not node.requires_grad else node
    return LOOK_INSIDE


class Invocation:
    """`arguments` are new copies of the step's. `other` may replace what is no variable and no module."""

    def __init__(
        self,
        step: Call,
        tensor: Callable[[Var], Any],
        side: str,
        other: Callable[[Any], Any] = lambda _: LOOK_INSIDE,
    ) -> None:
        self._side, self._other = side, other
        self.modules: list[tuple[ModuleState, torch.nn.Module]] = []
        self.replaced: set[int] = set()  # the ids of what `other` gave
        self._buffers: list[tuple[torch.nn.Module, str, torch.Tensor]] = []
        self.copier = opened(tensor, self._convert)
        self.arguments: tuple[tuple[Any, ...], dict[str, Any]] = self.copier((step.args, step.kwargs))
        self.roots: dict[str, Any] = {" args": self.arguments[0], " kwargs": self.arguments[1]}
        for var, attributes in step.code.attributes.items():
            _attach(tensor(var), self.copier(attributes))
        for node in list(self.copier.copies.values()) if step.code.ids else ():
            if isinstance(node, dict):
                fill(
                    node,
                    node,
                    lambda x: id(tensor(step.code.ids[x])) if type(x) is int and x in step.code.ids else x,
                )
        if step.code.removed:
            found = Survey(self.roots, closures=False).found
            self.roots |= {REMOVED + path: found.get(path) for path in step.code.removed}

    def _convert(self, node: Any) -> Any:
        if not isinstance(node, ModuleState):
            if (other := self._other(node)) is not LOOK_INSIDE:
                self.replaced.add(id(other))
            return other
        module = with_tensors(node.modules[self._side], {})
        constants = Copier(_constant)
        for part in module.modules():
            vars(part).update(constants(own_attributes(part)))
        module = holding(module, {name: self.copier.start(value) for name, value in node.items()})
        for part in module.modules():
            self._buffers += [
                (part, name, buffer) for name, buffer in part._buffers.items() if buffer is not None
            ]
        self.modules.append((node, module))
        return module

    def finish(self, result: Any) -> Any:
        """Read the result's iterators and write back buffers.

        This runs right after the call, in its contexts.
        """
        for part, name, buffer in self._buffers:
            now = part._buffers.get(name)  # another one after `self.count = self.count + 1`
            if (
                now is not buffer
                and now is not None
                and (now.shape, now.dtype) == (buffer.shape, buffer.dtype)
            ):
                with torch.no_grad():
                    part._buffers[name] = buffer.copy_(now)
        if isinstance(result, torch.Tensor) and not self._has_containers():
            return result
        return with_iterators_read({"": result, **self.roots}, self.replaced)[""]

    def _has_containers(self) -> bool:
        forms = (form_of(type(argument)) for argument in (*self.arguments[0], *self.arguments[1].values()))
        return any(form is not Form.LEAF for form in forms)


def _attach(tensor: Any, attributes: dict[str, Any]) -> None:
    """Set the attributes for good, as the backward pass of an `autograd.Function` may look for them."""
    for name, value in attributes.items():
        if isinstance(tensor, torch.Tensor) or not hasattr(type(tensor), name):
            vars(tensor)[name] = value
