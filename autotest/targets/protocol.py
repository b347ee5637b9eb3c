"""What the rest of the package needs from a framework under test."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from types import MethodType, ModuleType
from typing import Any, Protocol

import torch

from autotest import sbp
from autotest._draw.layouts import PARTIALS, without_stripes
from autotest.placement import Layout, Placement, mesh_shape
from autotest.sbp import Sbp
from autotest.targets._rules import ShardingRules
from autotest.targets.mapping import CallMap

__all__ = ["Piece", "Target"]

_OPTIONAL = (
    *("shards", "partials", "empty_shards", "stripes", "balanced", "calls", "sharding_rules"),
    *("reset", "work", "end_case", "seed", "requires_grad", "gradient", "on_gradient", "on_one_rank"),
)


@dataclass(frozen=True)
class Piece:
    """What one rank holds of a tensor, with what the framework declares about the whole."""

    local: torch.Tensor
    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: Layout


class Target(Protocol):
    """A framework adapter. Register its class under the entry point group `autotest.targets`.

    Every rank makes the same calls in the same order, also ranks outside a tensor's placement.
    Whatever has a default here may be left out. An adapter whose tensors `torch.compile` can trace also has
    `traceable_move(layout)`, which gives `redistribute` as a traceable function of the tensor.
    """

    name: str
    script: ModuleType
    """What repro scripts copy: a module with the functions that docs/targets.md lists."""
    shards: bool = True
    """If not, each tensor is whole on every rank, whatever its layout."""
    partials: Sequence[Sbp] = PARTIALS
    """The kinds of partial that it has. No other is drawn."""
    empty_shards: bool = True
    """Whether it can make a tensor with fewer slices than ranks to split among. If not, none is drawn."""
    stripes: bool = False
    """Whether it can make a tensor with a striped split. If not, none is drawn."""
    balanced: bool = False
    """Whether shards are sized as by `torch.tensor_split`, rather than `torch.chunk`."""
    calls: CallMap | None = None
    """For a framework whose tensors are not torch's: its counterparts of torch's calls."""
    sharding_rules: ShardingRules | None = None
    """For a framework that has a rule for each op: what names causes, and what `sweep --rules` sweeps."""

    def version(self) -> str:
        """The framework's version, for reports and known findings."""

    def prepare(self, placement: Placement) -> None:
        """Get ready for tensors on `placement`. All ranks of the world call this together."""

    def reset(self) -> None:
        """Clear the framework's caches, so that earlier calls cannot affect later ones."""
        return None

    def work(self) -> int:
        """A count of the slow things done since `reset`, such as cache misses, at about 3 ms each.

        Budgets go by this and not by the clock, so that a seed gives the same cases on every machine.
        """
        return 0

    def end_case(self) -> None:
        """Let go of what the case's results still hold, as using them up would have."""
        return None

    def seed(self, seed: int) -> None:
        """Seed the framework's generator, if it is not torch's."""
        return None

    def place(self, piece: Piece, stride: Sequence[int], requires_grad: bool) -> Any:
        """A new leaf tensor made of this rank's piece, without communication.

        The piece may be a conjugate view. A framework that has none takes `piece.local.resolve_conj()`.
        """

    def copy(self, tensor: Any, local: torch.Tensor | None = None) -> Any:
        """A differentiable copy in the same layout, without communication; `local` replaces its data."""

    def redistribute(self, tensor: Any, layout: Layout) -> Any:
        """The framework's own move to another layout. The result shares no memory with `tensor`."""

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Make a call. With `calls`, `function` is a counterpart, or the user's code for the target."""

    def allowing_constants(self) -> AbstractContextManager[Any]:
        """A context in which plain tensors that the user's code makes count as broadcast."""

    def on_one_rank(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Without `calls`: the user's code for the target as a function of whole, plain tensors.

        It must need no other rank. If it raises, the rounding of that code's own formula is not excused.
        """
        return function

    def adopt(self, result: Any, placement: Placement) -> Any:
        """A call's result as one of the framework's tensors, or None if it is no tensor."""

    def read(self, tensor: Any) -> Piece:
        """This rank's piece on the CPU, without communication and without any effect on the tensor."""

    def requires_grad(self, tensor: Any) -> bool:
        return tensor.requires_grad

    def gradient(self, tensor: Any) -> Any:
        """What backward passes have left for a leaf, or None."""
        return tensor.grad

    def on_gradient(self, tensor: Any, report: Callable[[Any], None]) -> None:
        """With `calls`: let `report` see each gradient of the tensor as it is now, before any later write."""
        tensor.register_hook(report)

    def refuses(self, error: Exception) -> bool:
        """Whether the framework raised `error` on purpose, to say that it does not support the call."""


def with_defaults(adapter: Any) -> Target:
    """An adapter need not derive from `Target`, and may be older than some of its members."""
    for name in _OPTIONAL:
        if not hasattr(adapter, name):
            default = getattr(Target, name)
            setattr(adapter, name, MethodType(default, adapter) if callable(default) else default)
    return adapter


def as_used(target: Target, layout: Layout) -> Layout:
    """The layout that a tensor really gets, which is the one that reports must name."""
    if not target.shards:
        return Layout.broadcast(layout.placement)
    return replace(layout, balanced=True) if target.balanced and layout.count_along("split") > 1 else layout


def holdable(target: Target, layout: Layout, shape: Sequence[int]) -> Layout:
    """A drawn layout without stripes, and with broadcast for empty shards, if the target has no such."""
    if not target.stripes:
        layout = without_stripes(layout)
    if target.empty_shards:
        return layout
    sizes, axes = list(shape), list(layout.sbp)
    for axis, (along, count) in enumerate(zip(layout.sbp, mesh_shape(layout.placement), strict=True)):
        if along.kind == "split" and 0 < sizes[along.dim] < count:
            axes[axis] = sbp.broadcast
        elif along.kind == "split":
            sizes[along.dim] //= count
    return replace(layout, sbp=tuple(axes))
