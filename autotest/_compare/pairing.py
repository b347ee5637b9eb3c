"""The same step of two recordings, side by side."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from autotest._compare.assembling.layouts import Layouts
from autotest._compare.rows import Row
from autotest._compare.thresholds import Expected, Thresholds, error_between
from autotest._oracle.tensors.closeness import identical
from autotest._recording.batches import rows_of
from autotest._recording.format import Driver, Key, Observation, Phase, Recording, Step, TensorId
from autotest._recording.mesh import Axis, Mesh


@dataclass(frozen=True)
class StepPair:
    """All that it takes to judge the tensors of one step."""

    reference: Recording
    run: Recording
    number: int
    thresholds: Thresholds
    layouts: Layouts

    @property
    def expected(self) -> Step:
        return self.reference.steps[self.number]

    @property
    def actual(self) -> Step:
        return self.run.steps[self.number]

    @property
    def mesh(self) -> Mesh:
        return self.run.mesh

    @functools.cached_property
    def batch(self) -> list[torch.Tensor]:
        return [seen.pieces[0][0] for seen in self.expected.tensors.get(Phase.DATA, {}).values()]

    @functools.cached_property
    def rows(self) -> int:
        return rows_of(self.batch)

    def calls_of(self, phase: Phase, key: Key) -> dict[TensorId, Expected]:
        """What the reference has under this key, with one entry for each call."""
        seen = self.expected.tensors.get(phase, {}).get(key, Observation({0: []}))
        tensors = [TensorId(*key, call) for call in seen.calls]
        return {
            tensor: Expected(value, self.thresholds.noise_of(self.number, phase, tensor))
            for tensor, value in zip(tensors, seen.pieces[0], strict=True)
        }

    def due(self, phase: Phase) -> Iterator[tuple[Key, dict[TensorId, Expected]]]:
        for key in self.expected.tensors.get(phase, {}):
            yield key, self.calls_of(phase, key)

    def seen(self, phase: Phase, key: Key) -> Observation:
        return self.actual.tensors.get(phase, {}).get(key, Observation())

    def unexpected(self, phase: Phase) -> dict[Key, Observation]:
        """What only the run under test has."""
        due = self.expected.tensors.get(phase, {})
        return {key: seen for key, seen in self.actual.tensors.get(phase, {}).items() if key not in due}

    def ranks_lacking(self, seen: Observation) -> list[int]:
        """Those that should have a result, and do not. A step of the user's may leave some ranks idle."""
        everyone = range(self.mesh.size) if self.run.driver == Driver.OURS else ()
        return [rank for rank in everyone if rank not in seen.pieces]

    def is_a_fraction(self, row: Row, expected: Expected, axis: Axis, terms: list[torch.Tensor]) -> bool:
        """Equal numbers are terms only if the plain model gives as little for a part of the batch."""
        if not all(identical(terms[0], term) for term in terms) or identical(terms[0], expected.value):
            return False
        if self.number > 1 and row.phase not in (Phase.OUTPUT, Phase.ARGUMENT, Phase.LOSS):
            return False  # the plain model's state has the earlier steps' whole batches in it
        part = self.thresholds.on_part([(axis, 0)]).get((row.phase, row.tensor))
        if part is None or part.shape != terms[0].shape:
            return not expected.is_count
        return error_between(part, expected.value).norm < error_between(part, terms[0].double()).norm

    def row(self, phase: Phase, tensor: TensorId, seen: Observation, kind: str = "value") -> Row:
        return Row(tensor, phase, self.number, sorted(seen.pieces) or list(range(self.mesh.size)), kind=kind)
