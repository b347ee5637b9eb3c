"""Judge a backward pass, and name the forward step whose derivative is wrong."""

import functools
from collections.abc import Hashable

import torch

from autotest._oracle.assembly import Malformed, Whole
from autotest._oracle.closeness import coarsest, same_elements
from autotest._oracle.ledger import Ledger
from autotest._oracle.problems import Problem, wrong_elements
from autotest._oracle.reruns import rerun_backward
from autotest._oracle.rounding import Doubt, attempt
from autotest._oracle.rules import rule_arguments, rule_for
from autotest._program.edges import EDGE, edge_receiver, edge_step
from autotest._program.replay import filled
from autotest._program.steps import Call, Place, Var, needed_steps, variables


def examine_backward(ledger: Ledger, index: int, step: Call) -> Problem | None:
    backward = _Backward(ledger, index, step)
    if any(ledger.unusable.intersection(variables(call.result)) for call in backward.calls.values()):
        return Problem("consequence", [], "")
    problem = backward.examine()
    if problem and problem.witness:
        cut = backward.cut(problem.witness["key"])
        problem.blame = backward.blame(problem.witness["key"]) if cut is None else cut
        problem.witness["cut"] = cut is not None
    return problem


class _Backward:
    def __init__(self, ledger: Ledger, index: int, step: Call) -> None:
        self.ledger, self.index = ledger, index
        program, steps = ledger.program, needed_steps(ledger.program, [index])
        self.calls = {at: call for at in steps if isinstance(call := program[at], Call)}
        self.places = [place for at in steps if isinstance(place := program[at], Place)]
        self.inputs: dict[Hashable, Whole] = {
            (at, var): ledger.after[at][var.key]
            for at in steps[:-1]
            for var in program[at].writes
            if var.key in ledger.after[at]
        }
        dtypes = {key: whole.value.dtype for key, whole in self.inputs.items()}
        self.opened: dict[str, torch.Tensor] = {}  # by edge, the elements that a rule has settled
        self.run = functools.partial(rerun_backward, program, steps, dtypes, self.opened)
        self.precision = coarsest(torch.float64, *dtypes.values())
        # For each gradient, by key, the tensor that it is the gradient of.
        self.sources = {gradient.key: leaf for leaf, gradient in (step.gradients or {}).items()}
        if step.result is not None:
            asked = variables(step.kwargs.get("inputs", step.args[1:2]))
            self.sources |= {got.key: var for got, var in zip(step.result, asked, strict=False) if got}

    def examine(self) -> Problem | None:
        ledger, doubts, malformed = self.ledger, {}, None
        unjudged = self._take_over_edges()
        for key, expected in ledger.trace.expected[self.index].items():
            path = self._path(key)
            try:
                whole = ledger.enter(self.index, key, expected)
            except Malformed as error:
                if not malformed and not ledger.faulty.intersection(path):
                    malformed = Problem(
                        "gradient", error.ranks, f"{self._label(key)}: {error}", witness={"key": key}
                    )
                continue
            doubt = Doubt.of(whole, expected, coarsest(whole.value.dtype, expected.dtype), ledger.strictness)
            self._allow_nan(key, doubt)
            if doubt.wrong.any() and not unjudged.intersection(path):
                if not ledger.strictness.given:
                    doubt.precision = coarsest(self.precision, doubt.precision)
                doubts[key] = doubt
        if doubts and not malformed:
            singular = self._follow_open_gradients()
            doubts = {key: doubt for key, doubt in doubts.items() if singular.isdisjoint(self._path(key))}
            ledger.weigh(self.run, self.inputs, doubts, list(self.calls.values()))
            for key, doubt in doubts.items():
                if doubt.wrong.any():
                    return wrong_elements("gradient", self._label(key), key, doubt)
            # Taking over a gradient also takes over what went wrong before it.
            for key in (
                doubts if any(isinstance(name, str) for name in self.inputs.keys() - self.opened) else ()
            ):
                for edge in self._wrong_edges(self._path(key)).values():
                    if edge is not None:
                        return wrong_elements(
                            "gradient", f"on the way to {self._label(key)}, a gradient", key, edge
                        )
        return malformed

    def _allow_nan(self, key: str, doubt: Doubt) -> None:
        """At a NaN or an infinity, whether the slope is NaN depends on which of torch's own loops runs."""
        for place in self.places:
            if self.sources.get(key) in place.writes and place.value.shape == doubt.wrong.shape:
                doubt.wrong &= place.value.isfinite() | ~(doubt.actual.value.isnan() | doubt.expected.isnan())

    def _take_over_edges(self) -> set[int]:
        """Where a step has no right gradient, go on with the target's, so that the others are still judged.

        Returns the steps for which that cannot be done.
        """
        blind = {
            at for at, call in self.calls.items() if call.differentiable and self._has_no_right_gradient(at)
        }
        if not blind or sum(call.differentiable for call in self.calls.values()) < 2:
            return blind
        own = attempt(self.run, {name: whole.value for name, whole in self.inputs.items()})
        unjudged = set() if own and all(call.op.repeatable for call in self.calls.values()) else set(blind)
        for edge, expected in own.items():
            if edge.startswith(EDGE) and edge_step(edge) in blind:
                try:
                    self.inputs[edge] = self._handed_over(edge, expected)
                except Malformed:
                    unjudged.add(edge_step(edge))
        return unjudged

    def _follow_open_gradients(self) -> set[int]:
        """Where a step has several right gradients, go on with the one nearest to the target's.

        Returns the decompositions, if torch has no gradient at all for the vectors that the target chose.
        """
        wrappers = {at for at, call in self.calls.items() if call.open_results}
        if wrappers and not attempt(self.run, {name: whole.value for name, whole in self.inputs.items()}):
            return wrappers
        for at, call in reversed(self.calls.items()):
            nearest = rule_for(call.op.name).gradient
            if nearest is None or not call.differentiable:
                continue
            own = attempt(self.run, {name: whole.value for name, whole in self.inputs.items()})
            if not own and rule_for(call.op.name).phased:
                return {at for at, each in self.calls.items() if rule_for(each.op.name).phased}
            before = self._values_before(at)
            args, kwargs = rule_arguments(call, before)
            result = filled(call.outcome, self._values_before(at + 1))
            for edge, expected in own.items():
                if edge.startswith(EDGE) and edge_step(edge) == at and edge not in self.inputs:
                    try:
                        handed, source = self._handed_over(edge, expected), before[edge_receiver(edge)]
                    except Malformed:
                        continue
                    if (
                        expected.numel()
                        and edge_receiver(edge) in call.reads
                        and source.shape == expected.shape
                    ):
                        right = nearest(handed.value, expected, source, result, *args, **kwargs)
                        self.opened[edge] = ~same_elements(right, expected)
                        self.inputs[edge] = Whole(right.where(self.opened[edge], 0), handed.layout)
        return set()

    def _values_before(self, index: int) -> dict[Var, torch.Tensor]:
        found = (
            (name[1], whole.value)
            for name, whole in self.inputs.items()
            if isinstance(name, tuple) and name[0] < index
        )
        return dict(found)

    def _has_no_right_gradient(self, at: int) -> bool:
        """The step was found wrong already, or its derivative depends on a choice that we cannot see."""
        call = self.calls[at]
        seen = call.follows_seed or call.slope is not None
        if plain := rule_for(call.op.name).plain_gradient:
            args, kwargs = rule_arguments(call, {var: var for var in call.reads})
            seen = seen or plain(*args, **kwargs)
        return (call.seed is not None and not seen) or call.open_gradient or at in self.ledger.faulty

    def _path(self, key: str) -> list[int]:
        """The differentiable steps that the gradient passes through, in forward order."""
        source = self.sources.get(key)
        reached: set[Var | None] = {source, *(place.var for place in self.places if place.holder == source)}
        path = []
        for at, call in self.calls.items():
            if (
                call.differentiable
                and at != self.index
                and (source is None or reached.intersection(call.reads))
            ):
                reached.update(call.writes)
                path.append(at)
        return path

    def _label(self, key: str) -> str:
        for place in self.places:
            if self.sources.get(key) in place.writes:
                return f"the gradient of {place.var.key}"
        return "a gradient"

    def cut(self, key: str) -> int | None:
        """The first step on the way whose result has no autograd graph on the target."""
        ledger, path = self.ledger, self._path(key)
        events = [event for rank in ledger.ranks(self.index) for event in ledger.sightings[rank].events]
        return min(
            (event.step for event in events if event.kind == "detached" and event.step in path), default=None
        )

    def blame(self, key: str) -> int | None:
        """The last forward step that handed a wrong gradient back towards the leaf."""
        path = self._path(key)
        if len(path) < 2 or not all(call.op.repeatable for call in self.calls.values()):
            custom = [at for at in path if self.calls[at].op.custom]
            return max(custom or path, default=None)
        return max(map(edge_step, self._wrong_edges(path)), default=path[0])

    def _wrong_edges(self, path: list[int]) -> dict[str, Doubt | None]:
        """The wrong gradients that these steps handed over; None for one that is malformed."""
        ledger, doubts, malformed = self.ledger, {}, []
        own = attempt(self.run, {name: whole.value for name, whole in self.inputs.items()})
        for edge, expected in own.items():
            given = edge in self.inputs and edge not in self.opened
            if edge.startswith(EDGE) and edge_step(edge) in path and not given:
                try:
                    handed = self._handed_over(edge, expected)
                    doubts[edge] = Doubt.of(handed, expected, self.precision, ledger.strictness)
                except Malformed:
                    malformed.append(edge)
        ledger.weigh(self.run, self.inputs, doubts, list(self.calls.values()))
        return {edge: doubt for edge, doubt in doubts.items() if doubt.wrong.any()} | dict.fromkeys(malformed)

    def _handed_over(self, edge: str, expected: torch.Tensor) -> Whole:
        """A step that uses a tensor twice hands over two gradients, which count as their sum."""
        seen = self.ledger.sightings[self.ledger.ranks(self.index)[0]].actual[self.index]
        parts = [
            self.ledger.enter(self.index, key, expected) for key in seen if key.rpartition("#")[0] == edge
        ]
        if len(parts) == 1:
            return parts[0]
        total = sum((part.value for part in parts), torch.zeros_like(expected))
        return Whole(total, self.places[0].layout.broadcast(self.calls[self.index].placement))
