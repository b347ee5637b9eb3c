"""The target's tensors, put together from all ranks' pieces, as they stand after each step."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property

import torch

from autotest._oracle.evidence.trace import RankTrace, Trace
from autotest._oracle.rounding.allowance import StepReference, Unrepeatable, rule_out_rounding
from autotest._oracle.rounding.extremes import accept_out_of_range, accept_shared_overflow
from autotest._oracle.rounding.formulas import OnOneRank
from autotest._oracle.rounding.graphs import explain_by_graph, graph_among
from autotest._oracle.rounding.stateful import Counterparts, explain_by_new_tape, explain_by_tape
from autotest._oracle.tensors.assembly import Malformed, Whole, assemble, check_declared
from autotest._oracle.tensors.closeness import Strictness
from autotest._oracle.tensors.correlation import correlation
from autotest._oracle.tensors.difference import Difference, Results, Run, Tensors
from autotest._oracle.tensors.results import is_number_key
from autotest._program.edges import Key
from autotest._program.steps import Call, Place, Var
from autotest.placement import members
from autotest.targets.protocol import Piece


class GatheredCase:
    """All ranks' traces of a case on rank 0, with what the judge has found out about them so far."""

    def __init__(
        self,
        trace: Trace,
        rank_traces: Mapping[int, RankTrace],
        strictness: Strictness,
        on_one_rank: OnOneRank | None = None,
    ) -> None:
        self.on_one_rank = on_one_rank  # if the target can run the user's code so
        self.trace, self.program = trace, trace.program
        self.rank_traces, self.strictness = rank_traces, strictness
        self.latest: dict[Key, Whole] = {}  # by key, before the step that is being judged
        self.after: dict[int, dict[Key, Whole]] = {index: {} for index in range(len(self.program))}
        self.faulty: set[int] = set()
        self.unusable: set[Var] = set()  # has no well-formed value on the target
        self.unjudged: dict[int, str] = {}  # forward steps whose gradient could not be judged, and why
        self.open_results: set[int] = set()  # steps of the user's code that return a decomposition's factors
        self.open_gradients: set[int] = set()  # those of them whose factors have no single gradient
        self._pieces: dict[Key, dict[int, Piece]] = {}
        self._least_correlation: float | None = None

    @contextmanager
    def correlating(self) -> Iterator[None]:
        """A context in which tolerances do not count: a result must be only rounded, or correlate well."""
        given = self.strictness
        self.strictness, self._least_correlation = given.automatic, given.pcc
        try:
            yield
        finally:
            self.strictness, self._least_correlation = given, None

    @cached_property
    def is_extreme(self) -> bool:
        """Whether a NaN or an infinity may be owed to the tool's choice of values, and not to the test's."""
        placed = (step.value for step in self.program if isinstance(step, Place))
        return self.trace.is_scaled and not any(value.isnan().any() for value in placed)

    def ranks(self, index: int) -> list[int]:
        """The ranks of the step's placement, which are the only ones that have a say."""
        return sorted(members(self.program[index].placement))

    def keys(self, index: int) -> list[Key]:
        """The keys of a step's results on either side, without its edges."""
        seen = (key for rank in self.ranks(index) for key in self.rank_traces[rank].actual[index])
        return [key for key in dict.fromkeys([*self.trace.expected[index], *seen]) if isinstance(key, str)]

    def pieces(self, index: int, key: Key) -> dict[int, Piece]:
        """A rank that saw no change in a variable still holds its earlier piece."""
        seen = {rank: self.rank_traces[rank].actual[index] for rank in self.ranks(index)}
        new = {rank: results[key] for rank, results in seen.items() if key in results}
        if isinstance(key, str) and key.startswith("x"):
            new = self._pieces[key] = dict(sorted({**self._pieces.get(key, {}), **new}.items()))
        return new

    def enter(self, index: int, key: Key, expected: torch.Tensor) -> Whole:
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
        if is_number_key(key):  # each rank's number is judged on its own; see `calls._numbers`
            pieces = dict.fromkeys(pieces, pieces[min(pieces)])
        self.after[index][key] = assemble(pieces, self.strictness, expected)
        return self.after[index][key]

    def explain_by_rounding(
        self,
        run: Run,
        inputs: Mapping[Hashable, Whole],
        diffs: dict[Key, Difference],
        steps: Sequence[Call],
        index: int,
        nearest: Callable[[Tensors, Results], Results] | None = None,
    ) -> None:
        """Clear from `diffs`, the results of step `index`, what the rounding of `steps` explains."""
        custom, casts = any(step.op.custom for step in steps), any(step.modes.autocast for step in steps)

        def by_rounding() -> None:
            if not all(step.op.repeatable for step in steps):
                if self.trace.tape and index in self.trace.tape.ends:
                    explain_by_tape(self.trace.tape, index, diffs, self._counterparts(index))
                return
            try:
                rule_out_rounding(StepReference(run, custom, casts, nearest), inputs, diffs)
            except Unrepeatable:
                explain_by_new_tape(run, dict(inputs), diffs)

        if (graph := graph_among(steps)) is None:
            by_rounding()
        elif graph.open_gradients and len(steps) > 1:  # they are judged when each op is compiled alone
            for diff in diffs.values():
                diff.wrong.zero_()
        else:
            explain_by_graph(graph, run, inputs, diffs, by_rounding)
        if self.is_extreme:
            accept_out_of_range(diffs)
            if all(step.op.repeatable for step in steps):
                accept_shared_overflow(run, inputs, diffs)
        if (least := self._least_correlation) is not None:
            for diff in diffs.values():
                diff.wrong &= correlation(diff.actual.value, diff.expected) < least

    def _counterparts(self, index: int) -> Counterparts:
        found = []
        for at, step in enumerate(self.program[:index]):
            expected = {step.var.key: step.value} if isinstance(step, Place) else self.trace.expected[at]
            found += [(own, self.after[at][key]) for key, own in expected.items() if key in self.after[at]]
        return found[::-1]
