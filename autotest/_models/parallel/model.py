"""This rank's part of the parallel model, with its tensors under the plain model's names."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any

import torch

from autotest._models.template import Template
from autotest._models.training import Training
from autotest._proxy.tensors.running import UsageError
from autotest._recording.capture.names import joined, members, rename_by_weights
from autotest._recording.capture.optimizers import Stepper, master_copies
from autotest._recording.capture.pieces import Elements, LocalPieces
from autotest._recording.capture.values import fingerprint, local_part
from autotest._recording.format import EXTRA, Key, OptimizerSettings


class ParallelModel:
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
        self._buffers = set(template.buffers)
        # Between two steps FSDP may leave gathered parameters in the modules. These get the gradients.
        self._as_left = self.parameters()
        self._stepper: Stepper | None = None
        self._optimized: dict[str, torch.Tensor] = {}  # by path, what the optimizer would hold for it

    def _tensors(self) -> Iterator[tuple[str, str, torch.Tensor]]:
        """The path of each, the plain name that it seems to have, and the tensor."""
        for member in self.members:
            unregistered = (  # a plan may keep a buffer as an ordinary attribute
                (attribute, value)
                for attribute, value in vars(member.module).items()
                if isinstance(value, torch.Tensor) and joined(member.name, attribute) in self._buffers
            )
            for attribute, tensor in (*member.tensors(), *unregistered):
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

    def _paths(self, names: Collection[str]) -> dict[str, list[str]]:
        """For each of these plain weights that this rank has, the paths of the tensors that hold it."""
        paths = {name: [path] for name, (path, _) in self._by_name().items() if name in names}
        return paths | {
            name: [part.path for part in own] for name, own in self.probed.items() if own and name in names
        }

    def first_names(self) -> dict[str, str]:
        """See `Recording.first_names`. What probing has found is tied as in the plain model."""
        first: dict[int, str] = {}
        by_name = {name: first.setdefault(id(tensor), name) for name, (_, tensor) in self._by_name().items()}
        return by_name | {name: own for name, own in self._template.first_name.items() if own in self.probed}

    def extra(self) -> dict[str, torch.Tensor]:
        """The trainable parameters that hold no weight of the plain model, as far as is known."""
        named = {
            id(tensor) for name, (_, tensor) in self._by_name().items() if name in self._template.tensors
        }
        probed = {part.path for found in self.probed.values() for part in found}
        return {
            path: parameter
            for path, parameter in self.parameters().items()
            if parameter.requires_grad and id(parameter) not in named and path not in probed
        }

    def rename_modules(self, found: dict[str, list[Elements]]) -> None:
        held: dict[str, set[str]] = {}
        for name, elements in found.items():
            for part in elements:
                held.setdefault(part.path, set()).add(name)
        template = self._template
        plain = {
            name: {template.first_name[joined(name, inner)] for inner, _ in module.named_parameters()}
            for name, module in template.model.named_modules(remove_duplicate=False)
        }
        rename_by_weights(self.members, held, plain)

    def zero_grad(self) -> None:
        for part in self.parts:
            part.zero_grad()
        for parameter in self._as_left.values():
            parameter.grad = None

    def has_gradients(self) -> bool:
        return any(own.grad is not None for own in (*self._as_left.values(), *self.parameters().values()))

    def weights(self, names: Collection[str]) -> dict[Key, LocalPieces]:
        """Parameters or buffers, by their plain names."""
        self._buffers |= {name for name in names if name not in self._template.parameters}
        return self._pieces({path: tensor.detach() for path, _, tensor in self._tensors()}, set(names))

    def fingerprints(self) -> dict[str, tuple[Hashable, Hashable]]:
        """Of each parameter's form and of its values. FSDP swaps and frees the memory of some as it goes."""
        found: dict[str, tuple[Hashable, Hashable]] = {}
        for path, parameter in self.parameters().items():
            local = local_part(parameter)
            if type(local) in (torch.Tensor, torch.nn.Parameter) and local.untyped_storage().size():
                found[path] = (type(parameter), local.shape, local.dtype), fingerprint(parameter)
        return found

    def written_since(self, before: Mapping[str, tuple[Hashable, Hashable]]) -> list[str]:
        """The plain names of the parameters that have other values than at an earlier `fingerprints`."""
        now = self.fingerprints()
        changed = {
            path
            for path in now.keys() & before
            if now[path][0] == before[path][0] and now[path] != before[path]
        }
        return [
            name
            for name, paths in self._paths(self._template.parameters).items()
            if changed.intersection(paths)
        ]

    def gradients(self, trainable: Collection[str]) -> dict[Key, LocalPieces]:
        """A missing one counts as zero. That of a parameter which neither side trains is left out."""
        tensors = {}
        trained = {path for paths in self._paths(set(trainable)).values() for path in paths}
        for path, _, tensor in self._tensors():
            gradient = self._as_left.get(path, tensor).grad if tensor.is_leaf else None
            gradient = tensor.grad if gradient is None and tensor.is_leaf else gradient
            if gradient is not None:
                tensors[path] = gradient.to_dense() if gradient.is_sparse else gradient.detach()
            elif path in trained:
                tensors[path] = torch.zeros_like(tensor)
        extra = {(path, EXTRA): LocalPieces([[tensors[path]]]) for path in self.extra() if path in tensors}
        return self._pieces(tensors, self._template.tensors) | extra

    def _pieces(
        self, tensors: Mapping[str, torch.Tensor], names: Collection[str], label: str = ""
    ) -> dict[Key, LocalPieces]:
        """`tensors` are by path, and each lies as the weight at that path does."""
        found = {
            (name, label): LocalPieces([[tensors[path]]])
            for name, (path, _) in self._by_name().items()
            if path in tensors and name in names
        }
        for name, parts in self.probed.items():
            if name in names and (own := [part for part in parts if part.path in tensors]):
                found[name, label] = LocalPieces([[tensors[part.path]] for part in own], own)
        return found

    def make_optimizer(self, training: Training) -> None:
        if own := [*dict.fromkeys(parameter for part in self.parts for parameter in part.parameters())]:
            self._stepper = training.stepper(own)
            masters = master_copies(self._stepper, own)
            self._optimized = {path: masters.get(tensor, tensor) for path, _, tensor in self._tensors()}

    def step_optimizer(self) -> OptimizerSettings | None:
        """None on a rank without parameters."""
        if self._stepper is None:
            return None
        groups, own = self._stepper.step(), set(self._optimized.values())
        weights = {
            name: [groups[self._optimized[path]] for path in paths if self._optimized.get(path) in groups]
            for name, paths in self._paths(self._template.parameters).items()
        }
        foreign = [group for tensor, group in groups.items() if tensor not in own]
        return OptimizerSettings(weights, foreign, self._stepper.scheduler_state())

    def optimizer_state(self) -> dict[Key, LocalPieces]:
        """Where a tensor holds parts of weights, only state of its shape can be told apart by weight."""
        found: dict[Key, LocalPieces] = {}
        probed = {part.path for parts in self.probed.values() for part in parts}
        for label, state in self._stepper.state().items() if self._stepper else ():
            tensors = {
                path: state[tensor]
                for path, tensor in self._optimized.items()
                if tensor in state and (path not in probed or state[tensor].shape == tensor.shape)
            }
            found |= self._pieces(tensors, self._template.parameters, label)
        return found
