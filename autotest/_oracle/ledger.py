"""The target's tensors, put together from all ranks' pieces, as they stand after each step."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from autotest._oracle.assembly import Malformed, Whole, assemble, check_declared
from autotest._oracle.closeness import Strictness, epsilon, size_of
from autotest._oracle.correlation import correlation
from autotest._oracle.graphs import graph_among, weigh_graph
from autotest._oracle.results import SCALAR
from autotest._oracle.rounding import Doubt, Run, rule_out_rounding
from autotest._oracle.trace import Sighting, Trace
from autotest._program.edges import EDGE
from autotest._program.steps import Call, Var
from autotest.placement import members
from autotest.targets.protocol import Piece


class Ledger:
    def __init__(self, trace: Trace, sightings: Mapping[int, Sighting], strictness: Strictness) -> None:
        self.trace, self.program = trace, trace.program
        self.sightings, self.strictness = sightings, strictness
        self.latest: dict[str, Whole] = {}  # by key, before the step that is being judged
        self.after: dict[int, dict[str, Whole]] = {index: {} for index in range(len(self.program))}
        self.faulty: set[int] = set()
        self.unusable: set[Var] = set()  # has no well-formed value on the target
        self._pieces: dict[str, dict[int, Piece]] = {}
        self._least_correlation: float | None = None

    @contextmanager
    def correlating(self) -> Iterator[None]:
        """Within, tolerances do not count: a result is right if it is only rounded, or correlates well."""
        given = self.strictness
        self.strictness, self._least_correlation = given.automatic, given.pcc
        try:
            yield
        finally:
            self.strictness, self._least_correlation = given, None

    def ranks(self, index: int) -> list[int]:
        """Only a placement's own ranks have a say."""
        return sorted(members(self.program[index].placement))

    def keys(self, index: int) -> list[str]:
        """The results of a step on either side."""
        seen = (key for rank in self.ranks(index) for key in self.sightings[rank].actual[index])
        return [
            key for key in dict.fromkeys([*self.trace.expected[index], *seen]) if not key.startswith(EDGE)
        ]

    def pieces(self, index: int, key: str) -> dict[int, Piece]:
        """A rank that saw no change in a variable still holds its earlier piece."""
        seen = {rank: self.sightings[rank].actual[index] for rank in self.ranks(index)}
        new = {rank: results[key] for rank, results in seen.items() if key in results}
        if key.startswith("x"):
            new = self._pieces[key] = dict(sorted({**self._pieces.get(key, {}), **new}.items()))
        return new

    def enter(self, index: int, key: str, expected: torch.Tensor) -> Whole:
        """Assemble one result, which must have the metadata of `expected`."""
        pieces = self.pieces(index, key)
        if missing := [rank for rank in self.ranks(index) if rank not in pieces]:
            raise Malformed(
                "value", missing, f"expected a tensor of shape {tuple(expected.shape)}, actual None"
            )
        placement = next(iter(pieces.values())).layout.placement
        if left_out := [rank for rank in pieces if rank not in members(placement)]:
            raise Malformed("shape", left_out, f"expected it on ranks {list(pieces)}, actual {placement}")
        check_declared(pieces, expected, self.strictness)
        if key.startswith(SCALAR):  # each rank's number is judged on its own; see `calls._numbers`
            pieces = dict.fromkeys(pieces, pieces[min(pieces)])
        self.after[index][key] = assemble(pieces, self.strictness, expected)
        return self.after[index][key]

    def weigh(
        self, run: Run, inputs: Mapping[Hashable, Whole], doubts: dict[str, Doubt], steps: Sequence[Call]
    ) -> None:
        """Clear from `doubts` what the rounding of `steps` explains."""
        if (graph := graph_among(steps)) is None:
            self._weigh(run, inputs, doubts, steps)
        elif graph.open_gradients and len(steps) > 1:  # they are judged when each op is compiled alone
            for doubt in doubts.values():
                doubt.wrong.zero_()
        else:
            weigh_graph(graph, run, inputs, doubts, lambda: self._weigh(run, inputs, doubts, steps))
        if (least := self._least_correlation) is not None:
            for doubt in doubts.values():
                doubt.wrong &= correlation(doubt.actual.value, doubt.expected) < least

    def _weigh(
        self, run: Run, inputs: Mapping[Hashable, Whole], doubts: dict[str, Doubt], steps: Sequence[Call]
    ) -> None:
        custom, chain = any(step.op.custom for step in steps), len(steps) > 1 or bool(graph_among(steps))
        repeatable = all(step.op.repeatable for step in steps)
        if repeatable and rule_out_rounding(run, inputs, doubts, self.strictness, chain=chain, custom=custom):
            return
        if not self.strictness.given:
            # They cannot run again, so allow what a long sum of the largest elements could lose.
            for doubt in doubts.values():
                doubt.allowance += size_of(doubt.expected).max() * epsilon(doubt.precision) ** 0.6
                doubt.accept(doubt.expected)
