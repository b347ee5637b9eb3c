"""The user's model and batches, and the copies of them that each side works on."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from autotest._engine.transport import take_from_rank_0
from autotest._models.batches import map_tensors, tensors_in
from autotest._models.names import tag
from autotest._program.modules import named_tensors, with_tensors
from autotest._proxy.running import UsageError
from autotest._ranks.link import Level, Link


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "reference", tensor).detach().cpu()


def _like(original: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    is_parameter = isinstance(original, torch.nn.Parameter)
    return torch.nn.Parameter(values, original.requires_grad) if is_parameter else values


class Template:
    """The plain model, to make copies of. It may share memory with the user's, so nothing writes to it."""

    def __init__(self, model: torch.nn.Module) -> None:
        originals, tensors = named_tensors(model), dict[int, torch.Tensor]()
        for name, each in originals.items():
            if type(each).__name__ == "DTensor" or torch.nn.parameter.is_lazy(each) or each.is_meta:
                raise UsageError(f"check_model: model must be plain and have its weights, unlike {name}")
            tensors[id(each)] = _like(each, _plain(each))
        self.model = with_tensors(model, {name: tensors[id(each)] for name, each in originals.items()})
        # Whatever else refers to the user's modules and tensors, as a hook may, now refers to ours.
        twins = dict(self.model.named_modules())
        memo: dict[int, Any] = {id(each): each for each in (*tensors.values(), *twins.values())}
        memo |= tensors | {id(each): twins[name] for name, each in model.named_modules()}
        for twin in twins.values():
            vars(twin).update(copy.deepcopy(vars(twin), memo))
        tag(self.model)
        self.modules = {name for name, _ in self.model.named_modules(remove_duplicate=False)}
        self.tensors = named_tensors(self.model)
        first: dict[int, str] = {}
        # A tied tensor has several names, of which the first stands for all.
        self.first_name = {name: first.setdefault(id(each), name) for name, each in self.tensors.items()}
        self.distinct = {name: self.tensors[name] for name in first.values()}
        self.parameters = dict(self.model.named_parameters(remove_duplicate=False))
        self.trainable = {name: each for name, each in self.parameters.items() if each.requires_grad}

    def names_of(self, name: str) -> list[str]:
        """All names of this tensor."""
        return [each for each, first in self.first_name.items() if first == self.first_name.get(name)]

    def copy(self, values: Callable[[str, torch.Tensor], torch.Tensor]) -> torch.nn.Module:
        """`values` gets a tensor's first name and the tensor, and returns a new one to put in its place."""
        memo = {id(each): _like(each, values(name, each.detach())) for name, each in self.distinct.items()}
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
        with_own_leaves(dict(each) if isinstance(each, Mapping) else each, torch.clone) for each in batches
    ]
    inputs = [leaf for _, leaf in tensors_in(own)]
    kinds = [f"{each.dtype} {each.shape}" for each in (*template.distinct.values(), *inputs)]
    shapes = link.exchange(Level.STEP, "check_model", kinds)
    if other := [rank for rank, each in shapes.items() if each != shapes[0]]:
        raise UsageError(
            f"check_model: the model or the inputs have other shapes on rank {other[0]} than on rank 0"
        )
    for tensor in inputs:
        take_from_rank_0(link, tensor)
    return own
