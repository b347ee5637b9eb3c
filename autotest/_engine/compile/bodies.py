"""Bodies that run a recorded program again through a backend. As any other case, they meet the oracle."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from autotest._core.objects.modules import WithModules
from autotest._core.objects.tree import leaves
from autotest._engine.compile.backends import Backend, NotCompiled, compiled
from autotest._engine.compile.graphs import first_backward, graph_of, roots_and_seeds, target_side, traceable
from autotest._oracle.evidence.trace import Trace, piece_from_json, piece_to_json
from autotest._oracle.tensors.assembly import Malformed, assemble
from autotest._program.graph import GRAPH, Compiled
from autotest._program.replay import copied, filled, modes_of
from autotest._program.steps import Call, Op, Place, Var, variables
from autotest._proxy.calls.backward import BACKWARD
from autotest._proxy.calls.sampling import seed_generators
from autotest._proxy.case import Case, required_case
from autotest._proxy.target.placing import place
from autotest._proxy.tensors.values import Value
from autotest._ranks.link import Level
from autotest.placement import members


@dataclass
class CompiledCase:
    """A case that was right in eager mode, with the two bodies that compile it."""

    eager: Trace  # of a run that was found right
    backend: Backend
    values: dict[Var, Value] = field(default_factory=dict)  # the new case's, by the eager run's variables
    handles: list[Any] = field(default_factory=list)  # a tensor that nobody holds is not watched for writes

    def __post_init__(self) -> None:
        self.graph, self.end = graph_of(self.eager), first_backward(self.eager)
        self.placement = self.graph.steps[0].placement

    def detaching_unused(self) -> "CompiledCase":
        other = CompiledCase(self.eager, self.backend)
        other.graph.unused = []
        return other

    def as_a_whole(self) -> None:
        case, graph = self._start(), self.graph
        target, seeds = case.recorder.target, [step.draw.seed for step in graph.steps if step.draw]

        def run(*inputs: Any) -> Any:
            seed_generators(target, [torch.default_generator], seeds[0] if seeds else 0)
            return compiled(traceable(graph, target, *inputs), self.backend)()

        op = Op(GRAPH, graph, self._on_members(case, run), custom=True)
        self.handles.append(results := case.call(op, [self.values[var] for var in graph.inputs], {}))
        made = [result._state for result in results]
        self.values |= dict(zip(graph.outputs, made, strict=False))
        exposed = dict(zip(graph.exposed, made[len(graph.outputs) :], strict=True))
        results_of_eager = self._eager_pieces()  # by the keys that they have now
        results_of_eager |= self._backward(case)
        self._share(case, results_of_eager, exposed)

    def step_by_step(self, only: str | None = None) -> None:
        """Each call, or each of one op, is a graph of its own, so that it can be blamed or meet its rule."""
        case = self._start()
        for step in self.graph.steps:
            op = step.op
            if only in (None, op.name):
                function = target_side(step, case.recorder.target)
                if isinstance(function, WithModules):
                    op = replace(op, target=replace(function, function=self._alone(case, function.function)))
                else:
                    op = replace(op, target=self._alone(case, function))
            with modes_of(step):
                self.handles.append(result := case.call(op, *filled((step.args, step.kwargs), self.values)))
            made = dict(leaves(result))
            self.values |= {var: made[at]._state for at, var in leaves(step.result) if isinstance(var, Var)}
        self._backward(case)

    def _start(self) -> Case:
        case, self.values, self.handles = required_case("check_graph"), {}, []
        self._place(case, self.graph.inputs)
        return case

    def _place(self, case: Case, wanted: list[Var]) -> None:
        for step in self.eager.program:
            if isinstance(step, Place) and step.var in wanted and step.var not in self.values:
                leaf = copied(step.value).requires_grad_(step.requires_grad)
                self.handles.append(
                    tensor := case.new_tensor(leaf, step.var.key if step.hidden_leaf else None)
                )
                place(case.recorder, tensor._state, step.layout, None, step.is_gradient, step.terms)
                self.values[step.var] = tensor._state
                self.values[step.hidden_leaf or step.var] = tensor._state.hidden_leaf or tensor._state

    def _alone(self, case: Case, function: Callable[..., Any]) -> Compiled:
        run = compiled(function, self.backend, must_run=False)
        return replace(self._on_members(case, run), original=function)

    def _on_members(self, case: Case, run: Callable[..., Any]) -> Compiled:
        def spare(*args: Any, **kwargs: Any) -> Any:
            raise NotCompiled("this rank is outside the placement, and has no say")

        return Compiled(run if case.recorder.link.rank in members(self.placement) else spare, self.backend)

    def _backward(self, case: Case) -> dict[str, Any]:
        """Returns this rank's pieces of the eager run's gradients, by the keys of the new ones."""
        if self.end is None or not isinstance(step := self.eager.program[self.end], Call):
            return {}
        self._place(case, variables(roots_and_seeds(step)))
        roots, seeds = filled(roots_and_seeds(step), self.values)
        case.call(BACKWARD, (roots,), {"grad_tensors": seeds})
        again, seen = case.recorder.trace.program[-1], self.eager.seen.actual[self.end]
        gradients = again.all_gradients if isinstance(again, Call) else {}
        return {
            gradients[self.values[leaf].placed].key: seen[gradient.key]
            for leaf, gradient in step.all_gradients.items()
            if leaf in self.values and self.values[leaf].placed in gradients and gradient.key in seen
        }

    def _eager_pieces(self) -> dict[str, Any]:
        steps = range(len(self.eager.program) if self.end is None else self.end)
        latest = {key: piece for at in steps for key, piece in self.eager.seen.actual[at].items()}
        return {value.key: latest[var.key] for var, value in self.values.items() if var.key in latest}

    def _share(self, case: Case, eager: dict[str, Any], exposed: dict[Var, Value]) -> None:
        """Tell the judge what the eager run gave, and which right answers the compiled one chose."""
        recorder, graph = case.recorder, self.graph
        pieces = eager | {f"chosen {var.key}": value.piece for var, value in exposed.items() if value.piece}
        own = {key: piece_to_json(piece) for key, piece in pieces.items()}
        replies = recorder.link.exchange(Level.STEP, "the end of a compiled run", own)
        held = {rank: replies[rank] for rank in members(self.placement)}
        wholes = {}
        for key in set.intersection(*map(set, held.values())):
            with suppress(Malformed):  # the judge has the same pieces, and says what is wrong with them
                parts = {rank: piece_from_json(reply[key]) for rank, reply in held.items()}
                wholes[key] = assemble(parts, recorder.strictness).value
        graph.chosen = {var: wholes.pop(key) for var in exposed if (key := f"chosen {var.key}") in wholes}
        graph.eager, expected = wholes, {var: value.snapshot for var, value in exposed.items()}
        # Other indices send the gradient another way.
        graph.open_gradients |= any(
            chosen.dtype is torch.int64
            and (own_indices := expected[var]) is not None
            and not torch.equal(chosen, own_indices)
            for var, chosen in graph.chosen.items()
        )
