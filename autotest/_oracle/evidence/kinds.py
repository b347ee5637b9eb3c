"""What shows a finding to be real: the tensor that is wrong, and the check that it fails.

A script is written from this and the recorded program alone. To add a kind of evidence, add its class here,
and register the end of its script in `_report/scripts/endings.py`. A kind that a rank other than 0 can note
must have fields that fit into JSON.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from autotest._oracle.rules.wrappers import Inner
from autotest._oracle.tensors.results import is_number_key
from autotest._program.edges import Key


@dataclass(frozen=True)
class Evidence:
    """The base of all kinds. On its own it names nothing: for an error, running the step is enough."""

    key: Key | None = field(default=None, kw_only=True)  # of the result that is wrong

    def to_json(self) -> list[Any]:
        return [type(self).__name__, vars(self)]

    @staticmethod
    def from_json(data: list[Any]) -> "Evidence":
        return globals()[data[0]](**data[1])


@dataclass(frozen=True, kw_only=True)
class WrongTensor(Evidence):
    """A tensor has other elements, another shape or another dtype than the reference's."""

    atol: float = math.inf  # passes any rounding, and fails the worst element
    numpy: torch.Tensor | None = None  # the right elements, if they are NumPy's and so not plain torch's
    lost_graph: bool = False  # it is a gradient, and a step on its way returned a detached tensor
    is_tensor: bool = False  # on both sides, and not a number or a container
    is_malformed: bool = False  # the target's is missing, or its shapes or dtypes are wrong


@dataclass(frozen=True, kw_only=True)
class PoorCorrelation(WrongTensor):
    """A tensor correlates less with the reference's than `pcc` asks for."""

    least: float


class ReplicaMismatch(WrongTensor):
    """Ranks that should hold the same elements or declare the same layout do not."""


class WrongStructure(Evidence):
    """The user's code returned or left behind other containers, objects or plain values."""


class WrongRequiresGrad(Evidence):
    """Only one side of a tensor requires a gradient."""


class OverwrittenGradient(Evidence):
    """The backward of the blamed step has written to the gradient that it got."""


@dataclass(frozen=True)
class RejectedResult(Evidence):
    """The op's rule, or the user's `compare`, has rejected the result as a whole."""

    numpy: dict[Key, torch.Tensor] = field(default_factory=dict)  # the right results, if they are NumPy's


@dataclass(frozen=True)
class WrongFactors(Evidence):
    """The user's function returns the factors of a decomposition, and they break its rule."""

    inner: Inner


@dataclass(frozen=True)
class WrongDraw(Evidence):
    """The base of the kinds for random ops, whose scripts run the program with one seed after another."""

    path: str  # of the result; or the key of an argument that the op writes to


class UnequalReplicaDraws(WrongDraw):
    """Replicas that had the same seed hold different draws."""


class UnrepeatableDraw(WrongDraw):
    """One seed gave two different draws."""


@dataclass(frozen=True)
class ImpossibleDraw(WrongDraw):
    """The elements of a draw do not fit together, as in a permutation that repeats one."""

    seed: int


@dataclass(frozen=True)
class DrawOutsideSupport(WrongDraw):
    """One element of a draw has a value that the distribution never gives."""

    seed: int
    position: int  # in the flattened result
    drawn: str
    allowed: str


@dataclass(frozen=True)
class WrongDistribution(WrongDraw):
    """A statistic over many draws tells the target from the reference; see `randomness.py`."""

    draws: int
    positions: list[list[int]]
    thresholds: list[Any]
    weights: list[Any]


NO_EVIDENCE: Evidence = Evidence()


def evidence_of_malformed(kind: str, key: Key | None) -> WrongTensor:
    """The evidence for pieces that make no whole tensor, given the kind of their finding."""
    is_tensor = not is_number_key(key)
    if kind == "replica":
        return ReplicaMismatch(key=key, is_tensor=is_tensor)
    return WrongTensor(key=key, is_tensor=is_tensor, is_malformed=True)
