"""A backward pass as one step, whose results are the gradients."""

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch

from autotest.program.steps import Call, Op, needed_steps
from autotest.proxy.calls import DualCall
from autotest.proxy.values import Value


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
        reached = sorted({var.number for at in steps for var in program[at].writes})
        values = [self.recorder.values[number] for number in reached]
        self.leaves = [
            v
            for v in values
            if v.reference.requires_grad and (v.reference.is_leaf or v.reference.retains_grad)
        ]
        self.gradients: dict[Value, Value] = {}
        if self.forward:
            self.recorder.enter_backward_of(self.forward[-1])

    def call_reference(self) -> Any:
        result = super().call_reference()
        recorder = self.recorder
        for leaf in self.leaves if self.op is BACKWARD else ():
            if (gradient := leaf.reference.grad) is not None:
                value = recorder.by_reference.get(id(gradient))
                value = value or recorder.register(
                    Value(gradient, recorder), leaf.placement or self.step.placement
                )
                self.gradients[leaf] = value
                recorder.trace.expected[self.index][value.key] = value.take_snapshot()
        self.step.gradients = {leaf.placed: gradient.placed for leaf, gradient in self.gradients.items()}
        return result

    def call_target(self, arguments: Any = None) -> Any:
        recorder, counts = self.recorder, Counter[str]()

        def hand_over(edge: str, gradient: Any) -> None:
            counts[edge] += 1
            if recorder.holds(self.index):
                piece = recorder.read(recorder.target.adopt(gradient, self.step.placement))
                recorder.trace.seen.actual[self.index][f"{edge}#{counts[edge]}"] = piece

        watched = self.forward if len(self.forward) > 1 else []
        with (
            recorder.edges.watching(watched, recorder.enter_backward_of, hand_over),
            recorder.target.allowing_constants() if self.custom else nullcontext(),
        ):
            return super().call_target(arguments)

    def run_target(self, reference_result: Any) -> None:
        super().run_target(reference_result)
        recorder = self.recorder
        for leaf in self.leaves if self.op is BACKWARD else ():
            gradient = (
                None if leaf.target is None else recorder.target.adopt(leaf.target.grad, self.step.placement)
            )
            if (value := self.gradients.get(leaf)) is not None:
                value.target, value.piece = gradient, None
                if gradient is not None:
                    recorder.observe(self.index, value)
            elif gradient is not None and recorder.holds(self.index) and recorder.read(gradient).local.any():
                recorder.note(
                    self.index,
                    "gradient",
                    "expected no gradient for a tensor, actual one that is not zero",
                    blame=recorder.blame,
                )
        for value in recorder.values:
            if (
                value.holder in self.gradients and value.target is not None
            ):  # so that either side shows its own
                value.reference.grad, value.target.grad = (
                    value.holder.reference.grad,
                    value.holder.target.grad,
                )  # type: ignore[union-attr]

    def lose(self) -> None:
        super().lose()
        for value in self.gradients.values():
            value.lost, value.target = True, None
