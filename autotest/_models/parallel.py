"""This rank's part of the parallel model, with its tensors under the plain model's names."""

from collections.abc import Iterator
from typing import Any

import torch

from autotest._models.copies import Template
from autotest._models.lockstep import Held
from autotest._models.names import joined, members, rename_by_weights
from autotest._models.observations import EXTRA, Key
from autotest._models.probing import Elements
from autotest._proxy.running import UsageError


class Parallel:
    """What `parallelize` has returned: one module, or a list of them such as a pipeline's stages."""

    def __init__(self, returned: Any, template: Template) -> None:
        parts = returned if isinstance(returned, list | tuple) else [returned]
        if not all(isinstance(part, torch.nn.Module) for part in parts):
            raise UsageError(
                f"check_model: parallelize must return a module, a list of modules or None, "
                f"got {returned!r:.200}"
            )
        self.returned, self.parts, self._template = returned, parts, template
        self.members = members(parts, template.modules)
        self.probed: dict[str, list[Elements]] = {}  # the weights that are not found by their names
        # Between two steps FSDP may leave gathered parameters in the modules. These get the gradients.
        self._as_left = self.parameters()

    def _tensors(self) -> Iterator[tuple[str, str, torch.Tensor]]:
        """The path of each, the plain name that it seems to have, and the tensor."""
        for member in self.members:
            for attribute, tensor in member.tensors():
                yield joined(member.path, attribute), joined(member.name, attribute), tensor

    def parameters(self) -> dict[str, torch.Tensor]:
        """By path, with a tied one under the first."""
        first: dict[int, tuple[str, torch.Tensor]] = {}
        for path, _, tensor in self._tensors():
            if isinstance(tensor, torch.nn.Parameter):
                first.setdefault(id(tensor), (path, tensor))
        return dict(first.values())

    def _by_name(self) -> dict[str, tuple[str, torch.Tensor]]:
        found: dict[str, tuple[str, torch.Tensor]] = {}
        for path, name, tensor in self._tensors():
            if self._template.first_name.get(name) not in self.probed:
                found.setdefault(name, (path, tensor))
        return found

    def ties_of(self, name: str) -> set[str]:
        named = self._by_name()
        return {other for other, (_, tensor) in named.items() if name in named and tensor is named[name][1]}

    def extra(self) -> dict[str, torch.Tensor]:
        """The trainable parameters that hold no weight of the plain model, as far as is known."""
        named = {id(each) for name, (_, each) in self._by_name().items() if name in self._template.tensors}
        probed = {each.path for found in self.probed.values() for each in found}
        return {
            path: each
            for path, each in self.parameters().items()
            if each.requires_grad and id(each) not in named and path not in probed
        }

    def rename_modules(self, found: dict[str, list[Elements]]) -> None:
        held: dict[str, set[str]] = {}
        for name, elements in found.items():
            for each in elements:
                held.setdefault(each.path, set()).add(name)
        template = self._template
        plain = {
            name: {template.first_name[joined(name, each)] for each, _ in module.named_parameters()}
            for name, module in template.model.named_modules(remove_duplicate=False)
        }
        rename_by_weights(self.members, held, plain)

    def zero_grad(self) -> None:
        for part in self.parts:
            part.zero_grad()
        for each in self._as_left.values():
            each.grad = None

    def has_gradients(self) -> bool:
        return any(each.grad is not None for each in (*self._as_left.values(), *self.parameters().values()))

    def weights(self) -> dict[Key, Held]:
        """Parameters and buffers."""
        tensors = {path: tensor.detach() for path, _, tensor in self._tensors()}
        return self._held(tensors)

    def gradients(self) -> dict[Key, Held]:
        """A missing one counts as zero. That of a parameter which neither side trains is left out."""
        template, tensors = self._template, {}
        trained = {path for name, (path, _) in self._by_name().items() if name in template.trainable}
        trained |= {each.path for name in template.trainable for each in self.probed.get(name, ())}
        for path, _, tensor in self._tensors():
            gradient = self._as_left.get(path, tensor).grad if tensor.is_leaf else None
            gradient = tensor.grad if gradient is None and tensor.is_leaf else gradient
            if gradient is not None:
                tensors[path] = gradient.to_dense() if gradient.is_sparse else gradient.detach()
            elif path in trained:
                tensors[path] = torch.zeros_like(tensor)
        extra = {(path, EXTRA): Held([[tensors[path]]]) for path in self.extra() if path in tensors}
        return {key: each for key, each in self._held(tensors).items() if key[0] in template.tensors} | extra

    def _held(self, tensors: dict[str, torch.Tensor]) -> dict[Key, Held]:
        held = {
            (name, ""): Held([[tensors[path]]])
            for name, (path, _) in self._by_name().items()
            if path in tensors
        }
        for name, found in self.probed.items():
            if own := [each for each in found if each.path in tensors]:
                held[name, ""] = Held([[tensors[each.path]] for each in own], own)
        return held
