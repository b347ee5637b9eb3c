"""What a framework that shards op by op can tell about its rules. See `Target.sharding_rules`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from autotest.placement import Layout, Placement

Function = Callable[..., Any]


@dataclass(frozen=True)
class ShardingRule:
    """The function that chooses the layouts in which an op runs."""

    kind: str  # "rule", "decomposition" or "handler"
    name: str
    module: str
    source: str  # the file and line
    ops: int = 1  # how many ops have a rule with this code
    is_made_per_op: bool = False  # each op has its own copy, as from a row of a table


@dataclass(frozen=True)
class RuleDecision:
    """What a rule made of one call."""

    rule: ShardingRule | None
    inputs: Sequence[Layout] | None = None  # that the kernel was to get; None if no strategy was chosen
    results: Sequence[Layout] = ()
    is_stale: bool = False  # a cache answered with what the rule had chosen for another call
    raised_in: str = ""  # the function outside the rule that failed to choose


@dataclass(eq=False)
class OpCall:
    """One call of an op on one rank. Its arguments and results hold a copied `Piece` for each tensor."""

    name: str  # as in "aten.add.Tensor"; empty for a redistribution that the program asked for
    function: Function  # which does the same with plain tensors
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    strides: list[tuple[int, ...]]  # this and the next lists have an item for each tensor argument
    received: list[torch.Tensor] = field(default_factory=list)  # by the kernel, after any redistribution
    after: list[Any] = field(default_factory=list)
    result: Any = None
    raised: str = ""  # "redistribution", or "op" for any other error
    # If it wrote to what should have been a view and is a copy: the call that made the copy.
    written_copy: "OpCall | None" = None
    decision: Callable[[], RuleDecision] = lambda: RuleDecision(None)  # slow, and so asked of few calls


class ShardingRules(Protocol):
    """A framework's sharding rules, which are looked at and never changed."""

    factories: Mapping[str, Function]
    """By name, functions that make a new tensor like their argument, whether that is plain or not."""

    def registered(self) -> Sequence[Function]:
        """The op overloads that have a rule."""

    def decomposed(self) -> Sequence[Function]:
        """Those that have none, but get their strategies from a decomposition."""

    def rule_of(self, op: Function) -> ShardingRule | None: ...

    def redistribution(self) -> ShardingRule | None:
        """The code that moves a tensor to another layout."""

    def offered(self, op: Function, args: Any, kwargs: Any, placement: Placement) -> list[list[Layout]]:
        """For each strategy that the rule offers for a call of plain tensors, the layouts of those."""

    def watching(self, report: Callable[[OpCall], None]) -> AbstractContextManager[Any]:
        """A context in which `report` gets each call that has ended. It must not communicate."""
