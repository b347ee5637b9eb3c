"""A backward pass as one step, whose results are the gradients."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from autotest._oracle.evidence.kinds import OverwrittenGradient
from autotest._oracle.rules import rule_for
from autotest._program.edges import Edge, Edges, HandOver, Key
from autotest._program.steps import Call, Op, needed_steps, step_name
from autotest._proxy.calls.incoming_gradients import IncomingGradients
from autotest._proxy.calls.sides import TorchReference
from autotest._proxy.calls.torch_calls import TorchCall
from autotest._proxy.target.gradient_hooks import GradientHooks
from autotest._proxy.target.recorder import Recorder
from autotest._proxy.tensors.values import NO_CONTEXT, Value, frozen, keeps_gradient
from autotest.placement import Placement


def _backward_where_possible(tensors: Any, grad_tensors: Any = None, **options: Any) -> None:
    """A target that lost the graph gives no gradient. That is the finding, rather than torch's error."""
    roots = list(tensors) if isinstance(tensors, Sequence) else [tensors]
    seeds = list(grad_tensors) if isinstance(grad_tensors, Sequence) else [grad_tensors] * len(roots)
    if pairs := [(root, seed) for root, seed in zip(roots, seeds, strict=True) if root.requires_grad]:
        torch.autograd.backward([root for root, _ in pairs], [seed for _, seed in pairs], **options)


BACKWARD = Op("torch.autograd.backward", torch.autograd.backward, _backward_where_possible)


class BackwardCall(TorchCall):
    """A call of `backward` or `grad`. It also records the gradient that each forward step hands back."""

    def __init__(self, recorder: Recorder, op: Op, args: Any, kwargs: Any, placement: Placement) -> None:
        super().__init__(recorder, op, args, kwargs, placement, TorchReference())
        self.amend(gradients={})
        program = self.recorder.trace.program
        steps = needed_steps(program, [self.index])[:-1]
        self.forward = [at for at in steps if isinstance(call := program[at], Call) and call.differentiable]
        self.custom = any(isinstance(call := program[at], Call) and call.op.custom for at in self.forward)
        self.repeatable = all(call.op.repeatable for at in steps if isinstance(call := program[at], Call))
        reached = sorted({var.number for at in steps for var in program[at].writes})
        values = [self.recorder.values[number] for number in reached]
        self.reached = [value for value in values if keeps_gradient(value.reference)]
        self.overwritten_on_reference: list[int] = []
        if self.forward:
            self.recorder.enter_backward_of(self.forward[-1])

    def leaves_to_watch(self) -> list[Value]:
        return self.reached if self.op is BACKWARD else []

    def may_keep_state(self) -> bool:
        return not self.repeatable

    def _watching(self, edges: Edges | GradientHooks, enter: Callable[[int], None], keep: HandOver) -> Any:
        """A context in which `keep` gets each gradient that a step hands over. One step alone needs none."""
        program, counts = self.recorder.trace.program, Counter[Edge]()
        if len(self.forward) < 2 and not any(
            rule_for(step_name(program[at])).gradient for at in self.forward
        ):
            return NO_CONTEXT

        def hand_over(edge: Edge, gradient: Any) -> None:
            counts[edge] += 1
            if self.recorder.holds(self.index):
                keep(replace(edge, part=counts[edge]), gradient)

        return edges.watching(self.forward, enter, hand_over)

    def call_reference(self) -> Any:
        expected: dict[Key, torch.Tensor] = {}

        def keep(key: Edge, gradient: torch.Tensor) -> None:
            expected[key] = frozen(gradient)

        edges, incoming = self.recorder.reference_edges, IncomingGradients(lambda gradient: gradient)
        with self._watching(edges, lambda _: None, keep), edges.receiving(self.forward, incoming.receive):
            result = super().call_reference()
        self.overwritten_on_reference = incoming.overwritten()
        self.recorder.trace.expected[self.index] |= expected
        return result

    def call_target(self, operands: Callable[[Value], Any] | None = None) -> Any:
        recorder = self.recorder

        def keep(key: Edge, gradient: Any) -> None:
            piece = recorder.read(recorder.target.adopt(gradient, self.step.placement))
            recorder.trace.seen.actual[self.index][key] = piece

        def elements(gradient: Any) -> torch.Tensor:
            return recorder.target.read(recorder.target.adopt(gradient, self.step.placement)).local

        edges, incoming = recorder.edges, IncomingGradients(elements)
        with (
            self._watching(edges, recorder.enter_backward_of, keep),
            edges.receiving(self.forward, incoming.receive)
            if isinstance(edges, Edges) and recorder.holds(self.index)
            else NO_CONTEXT,
            recorder.target.allowing_constants() if self.custom else NO_CONTEXT,
        ):
            result = super().call_target(operands)
        if writers := [step for step in incoming.overwritten() if step not in self.overwritten_on_reference]:
            message = "the call's backward wrote to its incoming gradient, which other calls may share"
            recorder.note(self.index, "gradient", message, blame=writers[-1], evidence=OverwrittenGradient())
        return result
