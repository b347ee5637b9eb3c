"""One run of the plain model through one step."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from autotest._compare.divergence import BEFORE_STEP
from autotest._compare.thresholds import error_between
from autotest._draw.seeds import rewinding
from autotest._models.losses import OutputSlice, checked_loss, is_loss, own_loss, returned_loss
from autotest._models.reference.following import DecisionReplay, unseen_text
from autotest._models.reference.host import Convert, Host, ModelState, Precision
from autotest._models.template import Template, with_own_leaves
from autotest._models.training import STEP, Training, call
from autotest._oracle.tensors.closeness import identical
from autotest._program.autocast import following_autocast, reference_autocast
from autotest._program.memory import trim_heap
from autotest._program.replay import is_inexact, overwrite
from autotest._proxy.tensors.running import UsageError
from autotest._recording.batches import rows_of
from autotest._recording.capture.decisions import Decision, DecisionMode
from autotest._recording.capture.generation import GenerationTracer
from autotest._recording.capture.internals import in_backward
from autotest._recording.capture.names import members
from autotest._recording.capture.side_effects import KnownEffects, SideEffects
from autotest._recording.capture.values import map_tensors, results_in, tensors_in, unreadable_under
from autotest._recording.capture.watching import ModuleCall, Watcher
from autotest._recording.capture.work import InputReads, LookupFinder
from autotest._recording.format import INPUTS, Key, Phase, TensorId

Take = Callable[[Phase, TensorId, torch.Tensor], None]
OutputTensors = Mapping[TensorId, torch.Tensor]


@dataclass
class StepInputs:
    """What all runs of one step share. The later fields are filled in as the step goes on."""

    host: Host
    template: Template
    training: Training
    state: ModelState
    batch: Any
    alive: Callable[[], None]
    effects: KnownEffects | None = None
    written: list[str] = field(default_factory=list)  # the parameters that forward or backward write to
    generates: bool = False
    replay: DecisionReplay | None = None
    terms: dict[str, int] = field(default_factory=dict)  # see `OutputSlice.terms`


class Pass:
    """Call `forward` or `backward`, once. What stays afterwards holds no copy of the weights."""

    def __init__(self, step: StepInputs, precision: Precision, take: Take, traces: bool = False) -> None:
        """If it `traces` a generation, its flow has the decoding steps and the writers of the caches."""
        trim_heap(step.template.elements)
        self.generates, self._traces = step.generates, traces and step.generates
        self._tracer: GenerationTracer | None = None
        self._step, self._precision, self._take = step, precision, take
        self._leaves = with_own_leaves(step.batch, precision.convert)
        self._batch = map_tensors(torch.clone, self._leaves)
        self._log: list[tuple[str, torch.Tensor, torch.Tensor]] = []  # for a checkpoint's recomputation
        self.trainable: list[str] = []  # in the order in which backward finished them
        self.trained: dict[str, torch.Tensor | None] = {}  # by first name, with the gradient if it is sparse

    def forward(self, replaced: OutputTensors) -> None:
        """Take the outputs. Those in `replaced` get other values first."""

        def see(tensor: TensorId, value: torch.Tensor) -> None:
            if tensor in replaced:
                overwrite(value, replaced[tensor])
            self._take(Phase.OUTPUT, tensor, value)

        with self._step.host.running(self._step.state, self._precision) as model:
            with self._watching(model, see, with_gradients=False):
                (self._step.training.step or call)(model, self._batch)
            self._take_all(Phase.ARGUMENT, self.side_effects.arguments())

    def backward(self, outputs: OutputTensors, moved: Convert = torch.detach) -> None:
        """Take all tensors of the step. `outputs` take the place of the model's own, after `moved`."""

        def see(tensor: TensorId, value: torch.Tensor) -> None:
            self._take(Phase.OUTPUT, tensor, value)
            if tensor in outputs and not value.is_leaf and outputs[tensor].shape == value.shape:
                overwrite(value, moved(outputs[tensor]))

        with self._step.host.running(self._step.state, self._precision) as model:
            with self._watching(model, see, with_gradients=True):
                self._forward_and_backward(model)
            self._take_all(Phase.ARGUMENT, self.side_effects.arguments())
            self._take_activation_gradients()
            self._take_weights_gradients(model)
            self._take_state(model)

    def _take_all(self, phase: Phase, tensors: Mapping[Key, list[torch.Tensor]]) -> None:
        for key, values in tensors.items():
            for number, value in enumerate(values):
                self._take(phase, TensorId(*key, number), value)

    def _take_result(self, phase: Phase, function: str, result: Any) -> None:
        for path, value in results_in(result):
            self._take(phase, TensorId(function, path), value)

    def _enter(self, running: ModuleCall) -> None:
        self.side_effects.enter(running)
        if self._tracer:
            self._tracer.enter(running)

    def _leave(self, running: ModuleCall, output: Any) -> None:
        self.side_effects.leave(running)
        if self._tracer:
            self._tracer.leave(running)

    def _modes(self) -> list[AbstractContextManager[Any]]:
        return [DecisionMode(self._follow)] if self._step.replay else []

    @contextmanager
    def _watching(
        self, model: torch.nn.Module, see: Callable[[TensorId, torch.Tensor], None], with_gradients: bool
    ) -> Iterator[None]:
        step, modules = self._step, members([model], self._step.template.modules)

        def on_output(tensor: TensorId, value: torch.Tensor) -> None:
            see(tensor, value)
            if self._tracer:
                self._tracer.output(tensor, value)
            replay = None if self.watcher.running else step.replay
            if replay and (logits := replay.logits(tensor, value)) is not None:
                overwrite(value, logits)

        self.side_effects = SideEffects(modules, step.effects, looks=step.effects is None)
        self.watcher = Watcher(on_output, lambda _: step.alive(), self._enter, self._leave, with_gradients)
        self._tracer = GenerationTracer(self.watcher) if self._traces else None
        with ExitStack() as stack:
            stack.enter_context(rewinding())
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(self.watcher.watching(modules))
            stack.enter_context(following_autocast())
            if self._precision.autocast:
                stack.enter_context(reference_autocast(self._precision.autocast))
            for mode in filter(None, [*self._modes(), self._tracer]):
                stack.enter_context(mode)
            yield
        if self._tracer:
            self._tracer.finish()
        self._log.clear()

    def _loss(self, output: Any) -> torch.Tensor:
        share = OutputSlice(rows_of(self._leaves), terms=self._step.terms)
        return checked_loss(self._step.training.loss.of(output, share))

    def _forward_and_backward(self, model: torch.nn.Module) -> None:
        """It also notes when backward finishes each weight, and takes the loss unless we have made it up."""
        training, reached = self._step.training, dict[int, int]()

        def note(parameter: torch.Tensor) -> None:
            reached[id(parameter)] = next(self.watcher.clock)

        with ExitStack() as hooks:
            for parameter in model.parameters():
                if parameter.is_floating_point() or parameter.is_complex():  # the step may thaw a frozen one
                    requires_grad = parameter.requires_grad
                    hooks.enter_context(parameter.requires_grad_().register_post_accumulate_grad_hook(note))
                    parameter.requires_grad_(requires_grad)
            if training.step:
                result = training.step(model, self._batch)
                if self._has_generated(model, result):
                    return self._take_result(Phase.GENERATED, STEP, result)
                loss = returned_loss(result, STEP)
            else:
                if (own := self._loss(call(model, self._batch))).requires_grad:
                    own.backward()
                loss = own.reshape(()) if training.loss.function or training.parallel_step else None
        if loss is not None:
            self._take(Phase.LOSS, TensorId(Phase.LOSS.value), loss)
        times = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if parameter.requires_grad or parameter.grad is not None:
                # A layer's weight comes before its bias, whichever autograd finishes first.
                owner = model.get_submodule(name.rpartition(".")[0])
                mates = [parameter] if owner._modules else owner.parameters()
                times[name] = min(reached.get(id(mate), math.inf) for mate in mates)
                self.watcher.flow.nodes[TensorId(name)].time = times[name]
        self.trainable = sorted(times, key=times.__getitem__)

    def _has_generated(self, model: torch.nn.Module, result: Any) -> bool:
        return self.generates

    def _take_activation_gradients(self) -> None:
        gradients, flow = self.watcher.gradients, self.watcher.flow
        for tensor in sorted(gradients, key=lambda tensor: flow.node(tensor).time):
            first, *others = gradients.pop(tensor).values()
            self._take(Phase.ACTIVATION_GRADIENT, tensor, sum(others, first))
        for path, leaf in tensors_in(self._leaves):
            if leaf.grad is not None:
                self._take(Phase.ACTIVATION_GRADIENT, TensorId("", INPUTS + path), leaf.grad)

    def _take_weights_gradients(self, model: torch.nn.Module) -> None:
        parameters = {name: model.get_parameter(name) for name in self.trainable}
        if all(parameter.grad is None for parameter in parameters.values()):
            return

        def take(phase: Phase) -> None:
            for name, parameter in parameters.items():
                gradient = (
                    torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
                )
                self._take(phase, TensorId(name), gradient)

        if before_step := self._step.training.before_step:
            take(Phase.EARLY_GRADIENT)
            with rewinding():
                self._take_result(Phase.RETURNED, BEFORE_STEP, before_step(model))
        take(Phase.GRADIENT)
        for name, parameter in model.named_parameters():
            if parameter.grad is not None:
                self.trained[name] = parameter.grad if parameter.grad.is_sparse else None

    def _take_state(self, model: torch.nn.Module) -> None:
        self.side_effects.finish()
        self._take_all(Phase.ATTRIBUTE, self.side_effects.attributes())
        for name, buffer in model.named_buffers(remove_duplicate=False):
            self._take(Phase.BUFFER, TensorId(name), buffer)
        written = {name: model.get_parameter(name).detach() for name in self._step.written}
        for name, value in written.items():
            self._take(Phase.WRITTEN, TensorId(name), value)
        self.state = self._step.host.state(self._step.state).with_values(written)
        self.attributes = self.side_effects.attribute_objects()

    def _running_modules(self) -> list[str]:
        return [running.member.name for running in self.watcher.running]

    def _follow(self, decision: Decision) -> None:
        replay = self._step.replay
        assert replay is not None
        # In a recomputation a choice is known by its scores, and a draw by its numbers, which are the same.
        mark = decision.outcome if decision.dim is None or decision.guide is None else decision.guide
        if in_backward():
            earlier = [
                entry for entry in self._log if entry[0] == decision.label and entry[1].shape == mark.shape
            ]
            outcome = (
                min(earlier, key=lambda entry: error_between(entry[1], mark).norm)[2] if earlier else None
            )
        else:
            tensor = self.watcher.next_call(*replay.key(self._running_modules(), decision.label))
            self.watcher.flow.nodes[tensor].time = next(self.watcher.clock)
            outcome = replay.follow(tensor, decision)
            if self._tracer:
                self._tracer.decide()
            if replay.followed[tensor].flips or decision.is_sample:
                self._take(Phase.SCORES, tensor, mark)
            self._log.append(
                (decision.label, mark.detach().clone(), decision.outcome if outcome is None else outcome)
            )
        if (
            outcome is not None
            and outcome is not decision.outcome
            and outcome.shape == decision.outcome.shape
        ):
            decision.outcome.copy_(outcome)
            decision.settle()


class DryRun(Pass):
    """The first run of a step, which follows nothing. It learns what the step does, and shows any mistake."""

    def __init__(self, step: StepInputs, precision: Precision) -> None:
        super().__init__(step, precision, self._note_tensor)
        self.shapes: dict[str, list[int]] = {}  # of the model's outputs
        self.keys: set[Key] = set()  # of all tensors
        self.has_finite_gradients, self._has_graph = True, False
        self.unreadable: dict[Key, str] = {}  # the results that cannot be compared, and what each is
        self.decided: list[tuple[list[str], str]] = []  # the running modules, and the label
        self.dropouts: dict[str, float] = {}
        self.lookups = LookupFinder(dict(tensors_in(self._batch)))
        self.reads = InputReads(self._batch)

    def _leave(self, running: ModuleCall, output: Any) -> None:
        super()._leave(running, output)
        if not running.member.name:
            self._note_unreadable("", output)

    def _has_generated(self, model: torch.nn.Module, result: Any) -> bool:
        """A step that has only forgotten its backward pass has built a graph, and returns no tokens."""
        training = self._step.training
        updates = training.optimizer or training.before_step
        if result is None:
            self.generates = self.side_effects.model_calls > 1 and not (self._has_graph or updates)
        else:
            has_tokens = any(not is_inexact(value.dtype) for _, value in results_in(result))
            self.generates = not is_loss(result) and (has_tokens or not self._has_graph)
        self.generates &= all(parameter.grad is None for parameter in model.parameters())
        if self.generates and updates:
            raise UsageError(
                "check_model: step runs no backward pass, so leave out optimizer and before_step"
            )
        return self.generates

    def _take_result(self, phase: Phase, function: str, result: Any) -> None:
        super()._take_result(phase, function, result)
        self._note_unreadable(function, result)

    def _note_unreadable(self, name: str, result: Any) -> None:
        self.unreadable |= {(name, path): what for path, what in unreadable_under({"": result}).items()}
        self.keys.update(self.unreadable)

    def _note_tensor(self, phase: Phase, tensor: TensorId, value: torch.Tensor) -> None:
        self.keys.add(tensor.key)
        self._has_graph |= phase == Phase.OUTPUT and value.requires_grad
        if phase == Phase.OUTPUT and not tensor.name:
            self.shapes[tensor.path] = list(value.shape)
        elif phase == Phase.GRADIENT:
            self.has_finite_gradients &= bool(value.isfinite().all())

    def _modes(self) -> list[AbstractContextManager[Any]]:
        of_inputs = [self.lookups, self.reads] if self._step.training.adds_inputs else []
        return [DecisionMode(self._note_decision, self._refuse), *of_inputs]

    def _loss(self, output: Any) -> torch.Tensor:
        training = self._step.training
        effects = self.side_effects
        if not (self.shapes or self.unreadable or effects.arguments() or effects.attributes()):
            raise UsageError("check_model: the model's output has no tensor, so there is nothing to compare")
        if training.parallel_step and not training.loss.function and own_loss(output) is None:
            raise UsageError(
                "check_model: with parallel_step, the plain side needs the same loss; give loss or step"
            )
        return super()._loss(output)

    def _take_state(self, model: torch.nn.Module) -> None:
        super()._take_state(model)
        before, first_name = self._step.state.values, self._step.template.first_name

        def has_changed(name: str, tensor: torch.Tensor, convert: Convert) -> bool:
            kept = before.get(first_name.get(name, name))
            return kept is None or not identical(convert(kept), tensor.detach())

        parameters = dict(model.named_parameters(remove_duplicate=False))
        buffers = dict(model.named_buffers(remove_duplicate=False))
        self.written = [
            name for name, own in parameters.items() if has_changed(name, own, self._precision.convert)
        ]
        self.changed = [name for name, own in buffers.items() if has_changed(name, own, torch.detach)]
        self.buffers, self.effects = list(buffers), self.side_effects.known()

    def _note_decision(self, decision: Decision) -> None:
        if in_backward():
            return
        self.decided.append((self._running_modules(), decision.label))
        for running in self.watcher.running[-1:]:
            if isinstance(module := running.member.module, torch.nn.Dropout):
                self.dropouts[running.member.name] = 1 - module.p

    def _refuse(self, op: str) -> None:
        name = "".join(self._running_modules()[-1:])
        raise UsageError(unseen_text(self._step.template.model, name, f"it draws them with {op}"))
