"""The plain side's optimizer, in one precision."""

from dataclasses import replace
from typing import Any

import torch

from autotest._models.reference.host import Host, ModelState, Precision
from autotest._models.reference.passes import Take
from autotest._models.template import Template
from autotest._models.training import Training
from autotest._program.memory import trim_heap
from autotest._recording.capture.optimizers import Stepper, master_copies
from autotest._recording.format import OptimizerSettings, Phase, TensorId


class PlainOptimizer:
    """It holds the model's own parameters, which have this precision only while it takes a step."""

    def __init__(self, host: Host, template: Template, training: Training, precision: Precision) -> None:
        self._host, self._template, self._training, self._precision = host, template, training, precision
        self._stepper: Stepper | None = None
        self._masters: dict[torch.Tensor, torch.Tensor] = {}
        self._notes: dict[str, dict[str, Any]] = {}

    def _made(self, parameters: dict[str, Any], state: ModelState) -> Stepper:
        """Like the parallel side's, it sees what was trainable before the first step."""
        if self._stepper is None:
            for name, parameter in parameters.items():
                parameter.requires_grad_(name in self._template.trainable)
            self._stepper = self._training.stepper(parameters.values())
            self._masters = master_copies(self._stepper, list(parameters.values()))
            for name, parameter in parameters.items():
                parameter.requires_grad_(name in state.trainable)
        return self._stepper

    def step(
        self, state: ModelState, gradients: dict[str, torch.Tensor], take: Take
    ) -> tuple[ModelState, OptimizerSettings]:
        """It empties `gradients` as it goes, to save memory."""
        trim_heap(elements := self._template.elements)
        with self._host.running(state, self._precision, self._notes) as model:
            parameters = dict(model.named_parameters())
            stepper = self._made(parameters, state)
            for name in list(gradients):
                parameters[name].grad = gradients.pop(name).to(parameters[name].grad_dtype, copy=True)
            trim_heap(elements)
            groups = stepper.step()
            held = {name: self._masters.get(parameter, parameter) for name, parameter in parameters.items()}
            for label, tensors in stepper.state().items():
                for name in (name for name in held if held[name] in tensors):
                    take(Phase.OPTIMIZER, TensorId(name, label), tensors[held[name]])
            for name, parameter in model.named_parameters(remove_duplicate=False):
                take(Phase.PARAMETER, TensorId(name), parameter)
            for name, buffer in model.named_buffers(remove_duplicate=False):
                take(Phase.LATE_BUFFER, TensorId(name), buffer)
            after = self._host.state(state)
            after = replace(
                after, values={**after.values, **{name: p.detach() for name, p in parameters.items()}}
            )
        trim_heap(elements)
        weights = {name: [groups[tensor]] for name, tensor in held.items() if tensor in groups}
        own = set(held.values())
        foreign = [group for tensor, group in groups.items() if tensor not in own]
        return after, OptimizerSettings(weights, foreign, stepper.scheduler_state())
