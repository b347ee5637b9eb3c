"""What is known of a call while it runs."""

from dataclasses import replace
from typing import Any

import torch

from autotest._core.findings import Input
from autotest._oracle.rules import rule_for
from autotest._program.steps import Call, Op
from autotest._proxy.target.recorder import Recorder, describe
from autotest._proxy.tensors.values import Value


class CallState:
    """The step that a call has begun, and the tensors that it has read, made and changed so far."""

    def __init__(self, recorder: Recorder, step: Call, inputs: list[Value]) -> None:
        self.recorder, self.step, self.inputs = recorder, step, inputs
        self.index = recorder.begin(step, described(inputs))
        self.rule = rule_for(step.op.name)
        self.generators: list[torch.Generator] = [torch.default_generator]
        self.made: dict[str, Value] = {}  # the tensors among the results, by path
        self.new: list[Value] = []
        self.changed: list[Value] = []
        self.leaves: list[Value] = []  # whose `.grad` the call may set
        self.gradients: dict[Value, Value] = {}  # by leaf
        self.earlier_gradients: dict[Value, torch.Tensor | None] = {}  # the reference's, by leaf
        self.accumulated: set[Value] = set()  # drawn tensors to whose gradient the user's code has added
        self.copies: dict[Value, Any] = {}  # what the target got in place of an input's own tensor
        self.graphs_differ: list[Value] = []  # only one side of these requires a gradient

    @property
    def op(self) -> Op:
        return self.step.op

    def amend(self, **fields: Any) -> None:
        """Replace the step in the program by a copy with these fields."""
        self.step = self.recorder.trace.program[self.index] = self.step.amended(**fields)

    def amend_code(self, **fields: Any) -> None:
        self.amend(code=replace(self.step.code, **fields))


def described(values: list[Value]) -> list[Input]:
    return [describe(piece.shape, piece.dtype, piece.layout) for value in values if (piece := value.piece)]
