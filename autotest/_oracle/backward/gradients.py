"""Judge a backward pass, and name the forward step whose derivative is wrong.

The gradient that a step hands back to one of its inputs is an *edge*. Each edge is judged on the gradients
that the step really got on the target, just as each forward step is judged on the target's own inputs.
"""

import functools
from collections.abc import Hashable
from dataclasses import replace

import torch

from autotest._oracle.backward.passes import rerun_pass
from autotest._oracle.evidence.kinds import WrongTensor, evidence_of_malformed
from autotest._oracle.evidence.problems import Problem, wrong_elements
from autotest._oracle.gathered import GatheredCase
from autotest._oracle.rounding.extremes import saturated_slopes
from autotest._oracle.rounding.formulas import (
    OnOneRank,
    accept_own_formula,
    alone,
    has_own_formula,
    with_own_formula,
)
from autotest._oracle.rules import rule_arguments, rule_for
from autotest._oracle.tensors.assembly import Malformed, Whole
from autotest._oracle.tensors.closeness import coarsest, distance, in_blocks
from autotest._oracle.tensors.difference import Difference, Results, Tensors, attempt, still_open
from autotest._program.edges import Edge, Key
from autotest._program.replay import filled, is_inexact
from autotest._program.steps import Call, Place, Var, needed_steps, variables
from autotest.placement import Layout

_CLEARLY = 8  # times the allowance of its largest element, for a leaf's gradient to show a fault in a script
_SATURATED = "at large values, the target's formula gives NaN where the slope has vanished"


def examine_backward(case: GatheredCase, index: int, step: Call) -> Problem | None:
    backward = _BackwardCheck(case, index, step)
    if any(case.unusable.intersection(variables(call.result)) for call in backward.calls.values()):
        return Problem("consequence", [], "")
    faulty = (case.program[at] for at in case.faulty)
    spoiled = {var for step in faulty if isinstance(step, Call) and step.op.custom for var in step.writes}
    if not case.unusable.isdisjoint(spoiled.intersection(step.all_gradients)):
        return Problem("consequence", [], "")  # it adds to a `.grad` that the user's code has got wrong
    return backward.examine()


class _BackwardCheck:
    """The examination of one backward pass: its edges, and the gradients that it leaves in the leaves."""

    def __init__(self, case: GatheredCase, index: int, step: Call) -> None:
        self.case, self.index = case, index
        program, steps = case.program, needed_steps(case.program, [index])
        self.calls = {at: call for at in steps if isinstance(call := program[at], Call)}
        self.places = [place for at in steps if isinstance(place := program[at], Place)]
        self.values: dict[Hashable, Whole] = {
            (at, var): case.after[at][var.key]
            for at in steps[:-1]
            for var in program[at].writes
            if var.key in case.after[at]
        }
        self.steps = steps
        self.run = functools.partial(rerun_pass, program, steps, case.faulty)
        self.repeatable = all(call.op.repeatable for call in self.calls.values())
        # For each gradient, by key, the tensor that it is the gradient of.
        self.sources: dict[Key, Var] = {
            gradient.key: leaf for leaf, gradient in (step.gradients or {}).items()
        }
        if step.result is not None:
            asked = variables(step.kwargs.get("inputs", step.args[1:2]))
            self.sources |= {got.key: var for got, var in zip(step.result, asked, strict=False) if got}
        self.due: dict[Edge, torch.Tensor] = {}  # the edges of the reference's first run
        self.edges: dict[Edge, Whole] = {}  # the target's
        self.malformed: dict[Key, Malformed] = {}  # edges and leaves' gradients
        self.taken: dict[Edge, Whole] = {}  # the edges from which the reference goes on with the target's

    def examine(self) -> Problem | None:
        self._assemble_edges()
        blind = {at: why for at in self.calls if (why := self._why_no_right_gradient(at))}
        lined_up = self._lined_up()
        is_ruled = {at for at, call in self.calls.items() if rule_for(call.op.name).gradient}
        # The user's own tolerances are for the whole way to a leaf, rather than for each step anew.
        taking = lined_up & (blind.keys() | is_ruled) if self.case.strictness.given else lined_up
        self.taken = {key: diff for key, diff in self.edges.items() if key.step in taking}
        diffs = self._leaves() | {key: self._edge(key) for key in self.taken if key.step not in blind}
        if any(diff.wrong.any() for diff in diffs.values()):
            blind |= self._without_gradient_in_torch()
        unjudged = dict(blind)
        for key in [*diffs, *self.malformed]:
            makers = self._makers(key)
            if why := next((blind[at] for at in makers if at in blind), None):
                unjudged |= {at: why for at in makers if at not in blind}
                diffs.pop(key, None)
                if self.case.faulty.intersection(makers) or isinstance(key, Edge):
                    self.malformed.pop(key, None)
        self.case.unjudged |= unjudged
        if self.case.strictness.given:
            self.malformed = {key: problem for key, problem in self.malformed.items() if key in self.sources}
        if self.malformed:
            return self._malformed_problem()
        self._explain(diffs)
        return self._wrong_problem(wrong) if (wrong := still_open(diffs)) else None

    def _assemble_edges(self) -> None:
        """A step that uses a tensor twice hands over two gradients, which count as their sum."""
        case, parts = self.case, dict[Edge, list[Edge]]()
        for key, part in case.trace.expected[self.index].items():
            if isinstance(key, Edge):
                edge = replace(key, part=0)
                self.due[edge] = self.due[edge] + part if edge in self.due else part
        for rank in case.ranks(self.index):
            for key in case.rank_traces[rank].actual[self.index]:
                if isinstance(key, Edge) and key not in parts.setdefault(edge := replace(key, part=0), []):
                    parts[edge].append(key)
        self.seen = set(parts)
        for edge in self.seen & self.due.keys():
            try:
                self.edges[edge] = _added(
                    [case.enter(self.index, key, self.due[edge]) for key in parts[edge]]
                )
            except Malformed as error:
                self.malformed[edge] = error
        self.edges = {edge: self.edges[edge] for edge in self.due if edge in self.edges}

    def _lined_up(self) -> set[int]:
        """The steps that hand gradients to the same tensors on both sides.

        They do not if only one side has returned an input as it is, or has lost the graph. Such a step is
        judged together with those that its gradients go to.
        """
        odd = {edge.step for edge in self.seen | self.due.keys() if edge not in self.edges}
        return {edge.step for edge in self.edges} - odd if self.repeatable else set()

    def _leaves(self) -> dict[Key, Difference]:
        diffs: dict[Key, Difference] = {}
        for key, expected in self.case.trace.expected[self.index].items():
            if not isinstance(key, Edge):
                try:
                    whole = self.case.enter(self.index, key, expected)
                    diffs[key] = self._difference(whole, expected, self.sources.get(key), self.index)
                except Malformed as error:
                    self.malformed[key] = error
        return diffs

    def _edge(self, key: Edge) -> Difference:
        due = self.due[key]
        everywhere = Layout.broadcast(self.calls[self.index].placement)
        whole = self.edges.get(key) or Whole(torch.zeros_like(due), everywhere)
        return self._difference(whole, due, key.receiver, key.step)

    def _difference(
        self, whole: Whole, expected: torch.Tensor, source: Var | None, before: int
    ) -> Difference:
        precision = coarsest(whole.value.dtype, expected.dtype)
        diff = Difference(whole, expected, precision, self.case.strictness)
        source = next((place.var for place in self.places if source and place.hidden_leaf == source), source)
        if source and diff.wrong.any() and (value := self._values_before(before).get(source)) is not None:
            # At a NaN or a drawn infinity, whether the slope is NaN depends on which of torch's loops runs.
            drawn = any(place.requires_grad and place.value.isinf().any() for place in self.places)
            odd = ~value.isfinite() if drawn else value.isnan()
            if odd.shape == diff.wrong.shape:
                diff.wrong &= ~(odd & (whole.value.isnan() | expected.isnan()))
        return diff

    def _explain(self, diffs: dict[Key, Difference]) -> None:
        nearest = self._nearest if any(map(self._rule_of, self.taken)) else None
        inputs = self._inputs(self.taken)
        self.case.explain_by_rounding(self.run, inputs, diffs, list(self.calls.values()), self.index, nearest)
        if self.case.on_one_rank and self.repeatable and any(map(has_own_formula, self.calls.values())):
            self._explain_by_formulas(self.case.on_one_rank, inputs, diffs)

    def _explain_by_formulas(
        self, on_one_rank: OnOneRank, inputs: dict[Hashable, Whole], diffs: dict[Key, Difference]
    ) -> None:
        program = [with_own_formula(step, on_one_rank) for step in self.case.program]

        def formula(operands: Tensors) -> Results:
            # The backward pass needs the target's context too, but its operands stay plain.
            return on_one_rank(lambda: rerun_pass(program, self.steps, self.case.faulty, operands))()

        accept_own_formula(self.run, formula, inputs, diffs)
        if not self.case.is_extreme:
            return
        for key, diff in saturated_slopes(alone(formula), inputs, diffs).items():
            if own := [at for at in self._makers(key) if has_own_formula(self.calls[at])]:
                self.case.unjudged |= dict.fromkeys(own, _SATURATED)
                diff.wrong.zero_()

    def _own(self, taken: dict[Edge, Whole]) -> Results:
        return attempt(self.run, {name: whole.value for name, whole in self._inputs(taken).items()})

    def _inputs(self, taken: dict[Edge, Whole]) -> dict[Hashable, Whole]:
        return dict([*self.values.items(), *taken.items()])

    def _rule_of(self, edge: Edge) -> bool:
        call = self.calls[edge.step]
        return rule_for(call.op.name).gradient is not None and edge.receiver in call.reads

    def _nearest(self, inputs: Tensors, results: Results) -> Results:
        """Where a step has several right gradients, the one that is nearest to the target's."""
        found = dict(results)
        for edge in filter(self._rule_of, [edge for edge in self.taken if edge in results]):
            at, due = edge.step, self.due[edge]
            call, before = self.calls[at], self._values_before(at)
            rule, source = rule_for(call.op.name).gradient, before[edge.receiver]
            if rule and due.numel() and source.shape == due.shape:
                args, kwargs = rule_arguments(call, before)
                result = filled(call.outcome, self._values_before(at + 1))
                own = results[edge].to(due.dtype)
                right = rule(inputs[edge].to(due.dtype), own, source, result, *args, **kwargs)
                found[edge] = results[edge].where(right == own, right)
        return found

    def _without_gradient_in_torch(self) -> dict[int, str]:
        """The decompositions, if torch has no gradient at all for the vectors that the target chose."""
        phased = [
            at
            for at, call in self.calls.items()
            if at in self.case.open_results or rule_for(call.op.name).phased
        ]
        if not phased or not self.repeatable or self._own(self.taken):
            return {}
        self.taken = {}
        return dict.fromkeys(self.calls, "torch has no gradient for the vectors that the target chose")

    def _values_before(self, index: int) -> dict[Var, torch.Tensor]:
        named = ((name, whole) for name, whole in self.values.items() if isinstance(name, tuple))
        return {name[1]: whole.value for name, whole in named if name[0] < index}

    def _why_no_right_gradient(self, at: int) -> str | None:
        call = self.calls[at]
        if not call.differentiable or at == self.index:
            return None
        if at in self.case.faulty:
            return "its forward result is wrong"
        if call.draw and not call.draw.follows_seed and call.draw.slope is None:
            args, kwargs = rule_arguments(call, {var: var for var in call.reads})
            if not ((plain := rule_for(call.op.name).plain_gradient) and plain(*args, **kwargs)):
                return "its gradient depends on a random draw that its results do not show"
        return "its repeated values have no single gradient" if at in self.case.open_gradients else None

    def _makers(self, key: Key) -> list[int]:
        """The steps whose work shows in a gradient: all on its way, back to the edges that are taken over."""
        taking = {edge.step for edge in self.taken}
        if isinstance(key, Edge):
            return [
                key.step,
                *self._path(set(self.calls[key.step].writes), key.step, taking),
            ]
        return self._path(self._names_of(key), -1, taking)

    def _names_of(self, key: Key) -> set[Var] | None:
        """The tensor whose gradient has this key, with the drawn tensor that stands for it."""
        if (source := self.sources.get(key)) is None:
            return None
        return {source, *(place.var for place in self.places if place.hidden_leaf == source)}

    def _path(self, start: set[Var] | None, after: int = -1, ends: set[int] | None = None) -> list[int]:
        """The differentiable steps that depend on `start`, in forward order, short of those in `ends`."""
        reached, path = set(start or ()), []
        for at, call in self.calls.items():
            follows = call.differentiable and after < at != self.index and at not in (ends or ())
            if follows and (start is None or reached.intersection(call.reads)):
                reached.update(call.writes)
                path.append(at)
        return path

    def _label(self, key: Key) -> str:
        receiver = key.receiver if isinstance(key, Edge) else self.sources.get(key)
        name = next((place.var.key for place in self.places if receiver in place.writes), None)
        if isinstance(key, Edge) and not (name and sum(edge.receiver is receiver for edge in self.due) == 1):
            return f"the gradient that the call hands back to {key.receiver.key}"
        return f"the gradient of {name}" if name else "a gradient"

    def _malformed_problem(self) -> Problem:
        """The problem of a malformed gradient. That of a leaf goes first, since a script can show it."""
        key = min(self.malformed, key=lambda each: (isinstance(each, Edge), -self._last_maker(each)))
        error = self.malformed[key]
        problem = Problem("gradient", error.ranks, f"{self._label(key)}: {error}")
        problem.evidence, problem.label = evidence_of_malformed(error.kind, key), self._label(key)
        return self._blamed(problem, key)

    def _last_maker(self, key: Key) -> int:
        return key.step if isinstance(key, Edge) else -1

    def _wrong_problem(self, wrong: dict[Key, Difference]) -> Problem:
        key = max(wrong, key=self._last_maker)
        problem = self._blamed(wrong_elements("gradient", self._label(key), key, wrong[key]), key)
        if isinstance(key, Edge) and (leaf := self._leaf_that_shows(key.step)):
            assert isinstance(problem.evidence, WrongTensor)
            problem.evidence = replace(problem.evidence, key=leaf.key, atol=leaf.atol)
        return problem

    def _blamed(self, problem: Problem, key: Key) -> Problem:
        """The first step that lost the graph, or else the last one that handed back a wrong gradient."""
        is_edge, case = isinstance(key, Edge), self.case
        path = self._makers(key) if is_edge else self._path(self._names_of(key))
        events = [event for rank in case.ranks(self.index) for event in case.rank_traces[rank].events]
        cuts = [event.step for event in events if event.kind == "detached" and event.step in path]
        assert isinstance(problem.evidence, WrongTensor)
        problem.evidence = replace(problem.evidence, lost_graph=bool(cuts))
        if cuts or len(path) < 2:
            problem.blame = min(cuts or path, default=None)
            return problem
        others = [edge for edge in self.due if edge.step in path and edge not in self.taken]
        diffs: dict[Key, Difference] = {
            edge: self._edge(edge) for edge in others if edge not in self.malformed
        }
        self._explain(diffs)
        culprits = [edge for edge in others if edge in self.malformed or diffs[edge].wrong.any()]
        problem.blame = max((edge.step for edge in culprits), default=path[0])
        return problem

    def _leaf_that_shows(self, blamed: int) -> WrongTensor | None:
        """A script is simplest with a leaf's gradient, unless a cast, mask or sum hides the fault there."""
        right = self._own({edge: each for edge, each in self.taken.items() if edge.step > blamed})
        for key in self.sources:
            whole = self.case.after[self.index].get(key)
            if whole and key in right and blamed in self._path(self._names_of(key)) and whole.value.numel():
                gap = in_blocks(distance, whole.value, right[key]).max().item()
                diff = Difference(whole, right[key], whole.value.dtype, self.case.strictness)
                if gap > _CLEARLY * (allowed := diff.allowance.max().item()):
                    return WrongTensor(key=key, atol=min(gap / 2, _CLEARLY**2 * allowed), is_tensor=True)
        return None


def _added(parts: list[Whole]) -> Whole:
    if len(parts) == 1:
        return parts[0]
    total = functools.reduce(torch.add, (part.value for part in parts))
    terms = [term / part.divisor for part in parts for term in part.terms or [part.value]]
    return Whole(total, Layout.broadcast(parts[0].layout.placement), terms if is_inexact(total.dtype) else [])
