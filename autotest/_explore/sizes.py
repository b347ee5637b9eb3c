"""Give a sample other sizes.

A sample says that two sizes are both 5, but not whether they have to be equal. The reference does: sizes
form a *group* if it accepts a change of them together, and of no fewer.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from autotest._explore.parameters import ParameterRole, role_of
from autotest._explore.samples import MOST_ELEMENTS, Sample
from autotest._program.replay import is_inexact

SizeSlot = tuple[int, int | None]  # a leaf's position, and its dimension unless it is a plain integer
Accepts = Callable[[list[Any]], bool]
_MOST_SUBSETS = 24  # that are tried for one slot


@dataclass(frozen=True)
class TiedSizes:
    """Sizes of a sample that have to change together."""

    size: int
    slots: tuple[SizeSlot, ...]  # each holds the size, or a multiple of it


def _size_at(leaves: list[Any], slot: SizeSlot) -> int:
    at, dim = slot
    return leaves[at] if dim is None else leaves[at].shape[dim]


def _scaled(number: int, old: int, new: int) -> int:
    """The size with `new` in place of each factor `old`, since 25 elements may be 5 by 5."""
    return number if number % old else new * _scaled(number // old, old, new)


def _resized(leaves: list[Any], sizes: Mapping[TiedSizes, int]) -> list[Any] | None:
    """Tensors are cut short, or repeat themselves."""
    changed = list(leaves)
    for group, new in sizes.items():
        for at, dim in group.slots:
            old = _size_at(changed, (at, dim))
            size = _scaled(old, group.size, new)
            if dim is None:
                changed[at] = size
            elif changed[at].numel() // old * size > MOST_ELEMENTS:
                return None
            else:
                changed[at] = changed[at].detach().index_select(dim, torch.arange(size) % old)
    return changed


def _folded(leaves: list[Any], sizes: Mapping[TiedSizes, int]) -> list[Any] | None:
    """The tensor with its indices brought into the smaller sizes. Others, such as a label to ignore, stay."""
    smaller = {group.size: new for group, new in sizes.items() if new < group.size}

    def holds_indices(leaf: Any) -> bool:
        return isinstance(leaf, torch.Tensor) and not is_inexact(leaf.dtype) and leaf.dtype is not torch.bool

    def fold(leaf: torch.Tensor) -> torch.Tensor:
        return torch.where(leaf.long().abs() <= max(smaller), leaf.fmod(min(smaller.values())), leaf)

    if not smaller or not any(map(holds_indices, leaves)):
        return None
    return [fold(leaf) if holds_indices(leaf) else leaf for leaf in leaves]


def with_sizes(leaves: list[Any], sizes: Mapping[TiedSizes, int], accepts: Accepts) -> list[Any] | None:
    """The leaves with all these sizes, if the reference accepts them."""
    if (changed := _resized(leaves, sizes)) is None or accepts(changed):
        return changed
    folded = _folded(changed, sizes)
    return folded if folded and accepts(folded) else None


def with_most_sizes(leaves: list[Any], sizes: Mapping[TiedSizes, int], accepts: Accepts) -> list[Any]:
    """The leaves with as many of the new sizes as the op accepts."""
    sizes = {group: new for group, new in sizes.items() if new != group.size}
    if sizes and (changed := with_sizes(leaves, sizes, accepts)):
        return changed
    for group, new in sizes.items() if len(sizes) > 1 else ():
        leaves = with_sizes(leaves, {group: new}, accepts) or leaves
    return leaves


def _candidates(sample: Sample, first: SizeSlot, equal: list[SizeSlot]) -> Iterator[tuple[SizeSlot, ...]]:
    """Sets of slots with `first` in them, the smaller and likelier ones before the others."""

    def from_the_end(slot: SizeSlot) -> int | None:
        return None if slot[1] is None else slot[1] - sample.leaves[slot[0]].ndim

    rest = [slot for slot in equal if slot != first]
    subsets = [(first, *more) for count in range(3) for more in itertools.combinations(rest[:8], count)]
    lined_up = [
        tuple(slot for slot in equal if from_the_end(slot) == from_the_end(first)),
        tuple(slot for slot in equal if slot[1] == first[1]),
        tuple(slot for slot in equal if slot[1] is not None),
        tuple(equal),
    ]
    unique = {frozenset(slots): slots for slots in (*lined_up, *subsets[:_MOST_SUBSETS])}
    yield from sorted(unique.values(), key=len)


def find_groups(sample: Sample, accepts: Accepts) -> list[TiedSizes]:
    """Sizes 0 and 1 are left as they are: they are what their samples are about."""
    leaves = sample.leaves
    if sample.is_trusted:
        return []
    slots: list[SizeSlot] = [(at, dim) for at, tensor in sample.tensors.items() for dim in range(tensor.ndim)]
    slots += [
        (at, None)
        for at, name in sample.parameters.items()
        if type(leaves[at]) is int
        and role_of(sample.info, name) not in (ParameterRole.CODE, ParameterRole.DIMENSION)
    ]
    free = [slot for slot in slots if _size_at(leaves, slot) > 1]

    def can_change(group: TiedSizes) -> bool:
        # Not to 1, which would broadcast.
        news = [new for new in (group.size - 1, group.size + 1) if new > 1]
        return any(with_sizes(leaves, {group: new}, accepts) for new in news)

    groups = []
    for first in sorted((slot for slot in free if slot[1] is not None), key=lambda s: _size_at(leaves, s)):
        if first in free:
            size = _size_at(leaves, first)
            equal = [slot for slot in free if _size_at(leaves, slot) == size]
            multiples = tuple(slot for slot in free if _size_at(leaves, slot) % size == 0)
            options = dict.fromkeys([*_candidates(sample, first, equal), multiples])
            if group := next(filter(can_change, (TiedSizes(size, slots) for slots in options)), None):
                groups.append(group)
                free = [slot for slot in free if slot not in group.slots]
    return groups


def largest_size(sample: Sample, group: TiedSizes) -> int:
    """Cutting a structured tensor short keeps it sorted, triangular or positive definite. Repeats do not."""
    tensors = {at: sample.tensors[at] for at, dim in group.slots if dim is not None}
    most = 8 if max(tensor.ndim for tensor in tensors.values()) < 4 else 5
    structured = any(at not in sample.ranges and is_inexact(tensor.dtype) for at, tensor in tensors.items())
    return min(most, group.size) if structured or sample.sorted & tensors.keys() else most
