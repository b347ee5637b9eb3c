"""The user's model and batches, and the copies of them that each side works on."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from autotest._core.objects.modules import named_tensors, own_attributes, with_tensors
from autotest._core.objects.parts import attributes_of
from autotest._engine.transport import take_from_rank_0
from autotest._proxy.tensors.running import UsageError
from autotest._ranks.link import Level, Link
from autotest._recording.capture.names import tag
from autotest._recording.capture.values import map_tensors, tensors_in


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "reference", tensor).detach().cpu()


def _like(original: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A parameter keeps what the user has noted on it, such as its name or that it is not to decay."""
    if not isinstance(original, torch.nn.Parameter):
        return values
    parameter = torch.nn.Parameter(values, original.requires_grad)
    if type(original) is torch.nn.Parameter:
        vars(parameter).update(attributes_of(original))
        if original.grad_dtype != original.dtype:
            parameter.grad_dtype = original.grad_dtype
    return parameter


def loose_tensors(modules: Iterable[torch.nn.Module]) -> dict[int, torch.Tensor]:
    """By id, the tensors in the modules' ordinary attributes. `deepcopy` refuses one that has a history."""
    found = (tensor for _, tensor in tensors_in([own_attributes(module) for module in modules]))
    return {id(tensor): tensor for tensor in found if not (tensor.is_leaf and tensor.requires_grad)}


class Template:
    """The plain model, to make copies of. It may share memory with the user's, so nothing writes to it."""

    def __init__(self, model: torch.nn.Module) -> None:
        originals, tensors = named_tensors(model), dict[int, torch.Tensor]()
        for name, tensor in originals.items():
            if type(tensor).__name__ == "DTensor" or torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise UsageError(f"check_model: model must be plain and have its weights, unlike {name}")
            tensors[id(tensor)] = _like(tensor, _plain(tensor))
        self.title = type(model).__name__
        self.model = with_tensors(model, {name: tensors[id(tensor)] for name, tensor in originals.items()})
        # Whatever else refers to the user's modules and tensors, as a hook may, now refers to ours.
        twins = dict(self.model.named_modules())
        memo: dict[int, Any] = {key: _plain(tensor) for key, tensor in loose_tensors(model.modules()).items()}
        memo |= {id(own): own for own in (*tensors.values(), *twins.values())}
        memo |= tensors | {id(module): twins[name] for name, module in model.named_modules()}
        for twin in twins.values():
            vars(twin).update(copy.deepcopy(vars(twin), memo))
        tag(self.model)
        self.modules = {name for name, _ in self.model.named_modules(remove_duplicate=False)}
        self.tensors = named_tensors(self.model)
        first: dict[int, str] = {}
        # A tied tensor has several names, of which the first stands for all.
        self.first_name = {name: first.setdefault(id(tensor), name) for name, tensor in self.tensors.items()}
        self.distinct = {name: self.tensors[name] for name in first.values()}
        self.values = {name: tensor.detach() for name, tensor in self.distinct.items()}
        self.elements = sum(tensor.numel() for tensor in self.distinct.values())
        self.parameters = dict(self.model.named_parameters(remove_duplicate=False))
        self.trainable = {name for name, parameter in self.parameters.items() if parameter.requires_grad}
        self.buffers = [name for name in self.tensors if name not in self.parameters]

    def with_values(self, values: Mapping[str, torch.Tensor]) -> "Template":
        """The same model with other numbers in some weights, which are given by their first names."""
        other = copy.copy(self)
        other.values = self.values | dict(values)
        return other

    def copy(self, convert: Callable[[str, torch.Tensor], torch.Tensor]) -> torch.nn.Module:
        """`convert` gets a tensor's first name and its values, and returns a new one to put in its place."""
        memo = {
            id(tensor): _like(tensor, convert(name, self.values[name]))
            for name, tensor in self.distinct.items()
        }
        return copy.deepcopy(self.model, memo)

    def copy_of_rank_0(self, link: Link) -> torch.nn.Module:
        """A copy with rank 0's numbers, since a model made on import differs on each rank."""

        def shared(_: str, tensor: torch.Tensor) -> torch.Tensor:
            take_from_rank_0(link, own := tensor.clone())
            return own

        return self.copy(shared)


def with_own_leaves(batch: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """The batch with new tensors from `convert`, which get the gradients that the user's would."""
    return map_tensors(lambda leaf: convert(_plain(leaf)).requires_grad_(leaf.requires_grad), batch)


def batches_of_rank_0(batches: Sequence[Any], template: Template, link: Link) -> list[Any]:
    """Plain CPU copies of rank 0's batches. It also checks that the ranks' models have the same shapes."""
    own = [
        with_own_leaves(dict(batch) if isinstance(batch, Mapping) else batch, torch.clone)
        for batch in batches
    ]
    inputs = [leaf for _, leaf in tensors_in(own)]
    kinds = [f"{tensor.dtype} {tensor.shape}" for tensor in (*template.distinct.values(), *inputs)]
    shapes = link.exchange(Level.STEP, "check_model", kinds)
    if other := [rank for rank, theirs in shapes.items() if theirs != shapes[0]]:
        raise UsageError(
            f"check_model: the model or the inputs have other shapes on rank {other[0]} than on rank 0"
        )
    for tensor in inputs:
        take_from_rank_0(link, tensor)
    return own
