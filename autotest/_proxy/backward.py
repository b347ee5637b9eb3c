"""A backward pass as one step, whose results are the gradients."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autotest._oracle.rules import rule_for
from autotest._program.edges import Edges
from autotest._program.steps import Call, Op, needed_steps, step_name
from autotest._proxy.calls import DualCall
from autotest._proxy.gradient_hooks import GradientHooks
from autotest._proxy.running import NO_CONTEXT
from autotest._proxy.values import Value, frozen, keeps_gradient


def _backward_where_possible(tensors: Any, grad_tensors: Any = None, **options: Any) -> None:
    """A target that lost the graph gives no gradient. That is the finding, rather than torch's error."""
    roots = list(tensors) if isinstance(tensors, Sequence) else [tensors]
    seeds = list(grad_tensors) if isinstance(grad_tensors, Sequence) else [grad_tensors] * len(roots)
    if pairs := [(root, seed) for root, seed in zip(roots, seeds, strict=True) if root.requires_grad]:
        torch.autograd.backward([root for root, _ in pairs], [seed for _, seed in pairs], **options)


BACKWARD = Op("torch.autograd.backward", torch.autograd.backward, _backward_where_possible)


class BackwardCall(DualCall):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.step.gradients = {}
        program = self.recorder.trace.program
        steps = needed_steps(program, [self.index])[:-1]
        self.forward = [at for at in steps if isinstance(call := program[at], Call) and call.differentiable]
        self.custom = any(isinstance(call := program[at], Call) and call.op.custom for at in self.forward)
        self.repeatable = all(call.op.repeatable for at in steps if isinstance(call := program[at], Call))
        reached = sorted({var.number for at in steps for var in program[at].writes})
        values = [self.recorder.values[number] for number in reached]
        self.reached = [value for value in values if keeps_gradient(value.reference)]
        if self.forward:
            self.recorder.enter_backward_of(self.forward[-1])

    def leaves_to_watch(self) -> list[Value]:
        return self.reached if self.op is BACKWARD else []

    def may_keep_state(self) -> bool:
        return not self.repeatable

    def _watching(
        self, edges: Edges | GradientHooks, enter: Callable[[int], None], keep: Callable[[str, Any], None]
    ) -> Any:
        """A context in which `keep` gets each gradient that a step hands over. One step alone needs none."""
        program, counts = self.recorder.trace.program, Counter[str]()
        if len(self.forward) < 2 and not any(
            rule_for(step_name(program[at])).gradient for at in self.forward
        ):
            return NO_CONTEXT

        def hand_over(edge: str, gradient: Any) -> None:
            counts[edge] += 1
            if self.recorder.holds(self.index):
                keep(f"{edge}#{counts[edge]}", gradient)

        return edges.watching(self.forward, enter, hand_over)

    def call_reference(self) -> Any:
        expected: dict[str, torch.Tensor] = {}

        def keep(key: str, gradient: torch.Tensor) -> None:
            expected[key] = frozen(gradient)

        with self._watching(self.recorder.reference_edges, lambda _: None, keep):
            result = super().call_reference()
        self.recorder.trace.expected[self.index] |= expected
        return result

    def call_target(self, arguments: Any = None) -> Any:
        recorder = self.recorder

        def keep(key: str, gradient: Any) -> None:
            piece = recorder.read(recorder.target.adopt(gradient, self.step.placement))
            recorder.trace.seen.actual[self.index][key] = piece

        with (
            self._watching(recorder.edges, recorder.enter_backward_of, keep),
            recorder.target.allowing_constants() if self.custom else NO_CONTEXT,
        ):
            return super().call_target(arguments)
