"""A plain local tensor does not say how it is split. Find the wholes that the ranks' tensors may make."""

import fnmatch
import functools
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from autotest import sbp as sbps
from autotest._draw.layouts import as_sbp
from autotest._models.losses import Axis
from autotest._oracle.assembly import fold, reduced, replicas
from autotest._proxy.running import UsageError
from autotest.placement import Layout, Placement
from autotest.sbp import Sbp

Reading = tuple[Sbp, ...]  # one for each axis
Stated = tuple[Sbp | None, ...]  # None for an axis that is left to be worked out
COPIES = "copies"  # the axis of ranks that a mesh smaller than the world leaves over


@functools.cache
def _mesh(*sizes: int) -> Placement:
    return Placement("cpu", torch.arange(math.prod(sizes)).view(sizes).tolist())


def as_layout(reading: Reading, axes: Sequence[Axis]) -> Layout:
    return Layout(_mesh(*(axis.size for axis in axes)), reading)


def _join_shapes(shapes: list[Any], sbp: Sbp) -> Any:
    if None in shapes:
        return None
    dim = sbp.dim
    if dim >= len(shapes[0]) or len({(*each[:dim], *each[dim + 1 :], len(each)) for each in shapes}) > 1:
        return None
    return (*shapes[0][:dim], sum(each[dim] for each in shapes), *shapes[0][dim + 1 :])


def _reduced(terms: list[torch.Tensor], sbp: Sbp) -> torch.Tensor:
    return reduced(terms, sbp, len(terms) if sbp == sbps.partial_avg else 1)


def wholes(tensors: Sequence[torch.Tensor], reading: Reading, axes: Sequence[Axis]) -> list[torch.Tensor]:
    """One for each replica. `tensors` are in the order of the ranks."""
    layout = as_layout(reading, axes)
    return [fold(layout, "partial", terms, _reduced) for terms in replicas(layout, dict(enumerate(tensors)))]


def readings(
    tensors: Sequence[torch.Tensor], shape: Sequence[int], axes: Sequence[Axis], stated: Stated | None
) -> Iterator[Reading]:
    """The layouts in which the tensors make a whole of this shape, those without a pending sum first."""
    pending = [sbps.partial_sum, sbps.partial_avg] if tensors[0].is_floating_point() else []
    anything = [sbps.broadcast, *map(sbps.split, range(len(shape))), *pending]
    options = [
        [sbps.broadcast]
        if axis.size == 1 or axis.name == COPIES
        else anything
        if given is None
        else [sbps.split(given.dim + len(shape)) if given.dim < 0 else given]
        for axis, given in zip(axes, stated or [None] * len(axes), strict=True)
    ]
    shapes = {rank: tuple(each.shape) for rank, each in enumerate(tensors)}
    for reading in sorted(
        itertools.product(*options), key=lambda each: sum(s.kind == "partial" for s in each)
    ):
        if all(
            set(terms) == {tuple(shape)} for terms in replicas(as_layout(reading, axes), shapes, _join_shapes)
        ):
            yield reading


def reading_text(reading: Sequence[Sbp | None], axes: Sequence[Axis]) -> str:
    named = zip(reading, axes, strict=True)
    return ", ".join(f"{axis.name}: {sbp}" for sbp, axis in named if sbp is not None and axis.name != COPIES)


class Layouts:
    """The user's `layouts`, checked."""

    def __init__(self, given: Any, axes: Sequence[Axis], names: Collection[str]) -> None:
        if not isinstance(given, Mapping) or not all(isinstance(pattern, str) for pattern in given):
            raise UsageError(f"check_model: layouts must map name patterns to sbp, got {given!r}")
        for pattern in given:
            if not any(fnmatch.fnmatchcase(name, pattern) for name in names):
                raise UsageError(
                    f"check_model: no submodule, parameter or buffer matches layouts[{pattern!r}]"
                )
        self._stated = {pattern: self._checked(pattern, each, axes) for pattern, each in given.items()}

    @staticmethod
    def _checked(pattern: str, given: Any, axes: Sequence[Axis]) -> Stated | None:
        if given is None:
            return None
        own = [axis.name for axis in axes if axis.name != COPIES]
        if not isinstance(given, Mapping | list | tuple):
            given = {
                axis.name: given
                for axis in axes
                if axis.name in own and (len(own) == 1 or not axis.splits_batch)
            }
        elif not isinstance(given, Mapping) and len(given) == len(own):
            given = dict(zip(own, given, strict=True))
        if not isinstance(given, Mapping) or not set(given) <= set(own):
            raise UsageError(
                f"check_model: layouts[{pattern!r}] must be one sbp, or one for each of the axes {own}, "
                f"got {given!r}"
            )
        return tuple(as_sbp(given[axis.name])[0] if axis.name in given else None for axis in axes)

    def leaves_out(self, name: str) -> bool:
        return any(self._stated[pattern] is None for pattern in self._matches(name)[:1])

    def of(self, name: str) -> Stated | None:
        return next((self._stated[pattern] for pattern in self._matches(name)), None)

    def _matches(self, name: str) -> list[str]:
        return [pattern for pattern in self._stated if fnmatch.fnmatchcase(name, pattern)]
