"""Find the tensors in whatever a body returns."""

from typing import Any

import torch

from autotest._core.objects.iterators import is_iterator, read_ahead
from autotest._core.objects.nests import Survey
from autotest._proxy.calls.iterators import Items, Unending
from autotest._proxy.calls.objects import DualObject
from autotest._proxy.calls.scope import Scope


def returned_tensors(case: Scope, returned: Any) -> list[torch.Tensor]:
    """The tensors in containers, objects, dual objects and iterators. A module's weights do not count."""
    if isinstance(returned, torch.Tensor):
        return [returned]
    found: list[torch.Tensor] = []
    waiting, seen = [returned], {}
    for node in waiting:
        survey = Survey(
            {"": node}, closures=False, whole=lambda each: isinstance(each, torch.nn.Module | Items)
        )
        for leaf in survey.leaves.values():
            if id(leaf) in seen:
                continue
            seen[id(leaf)] = leaf
            if isinstance(leaf, torch.Tensor):
                found.append(leaf)
            elif isinstance(leaf, DualObject):
                found += _held_by(case, leaf)
            elif isinstance(leaf, Items | Unending):  # also those that the body has read
                waiting.append(leaf[:] if isinstance(leaf, Items) else leaf.items)
            elif is_iterator(leaf):
                waiting.append(read_ahead(leaf).items)
    return found


def _held_by(case: Scope, pair: DualObject) -> list[torch.Tensor]:
    """The tensors in a dual object that were compared, and so exist on both sides."""
    known = case.recorder.by_reference
    leaves = Survey({"": pair.reference}).leaves.values()
    return [case.handle(known[id(leaf)]) for leaf in leaves if id(leaf) in known]
