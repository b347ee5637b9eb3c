"""Which of two paired runs is under test, and which is the reference."""

from dataclasses import dataclass
from typing import TypeVar

import torch

from autotest._recording.script.store import Store
from autotest._runs.comparing.measures import Measure, floor_of
from autotest._runs.comparing.pairing import Pairing
from autotest._runs.comparing.samples import precision_of
from autotest._runs.steps import Step

T = TypeVar("T")


@dataclass(frozen=True)
class Sides:
    """One step of both."""

    pairing: Pairing
    number: int
    test_leads: bool

    @property
    def leader(self) -> Step:
        return self.pairing.leader.steps[self.number - 1]

    @property
    def follower(self) -> Step:
        return self.pairing.follower.steps[self.number - 1]

    def ordered(self, of_leader: T, of_follower: T) -> tuple[T, T]:
        """That of the run under test, and that of the reference."""
        return (of_leader, of_follower) if self.test_leads else (of_follower, of_leader)

    @property
    def test(self) -> Step:
        return self.leader if self.test_leads else self.follower

    @property
    def reference(self) -> Step:
        return self.follower if self.test_leads else self.leader

    @property
    def store(self) -> Store:
        """It has the tensors of both."""
        return self.pairing.follower.store

    @property
    def precision(self) -> str:
        """The reference's. One in float64 stands for the exact result, which float32 is not held to."""
        precision = precision_of(self.reference)
        return "float32" if precision == "float64" != precision_of(self.test) else precision

    @property
    def floor(self) -> float:
        return floor_of(self.precision)

    def measure(self, of_leader: torch.Tensor, of_follower: torch.Tensor) -> Measure:
        return Measure.between(*self.ordered(of_leader, of_follower))
