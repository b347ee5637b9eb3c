"""The plain side, on rank 0: the model as it is, and the same in a higher precision.

The precise run gives the tensors of the reference's recording, and the other one their rounding errors.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch

from autotest._compare.comparison import Stage, StageResult
from autotest._compare.thresholds import Expected, RecordedThresholds, error_between
from autotest._models.reference.following import DecisionReplay, unfollowed_text
from autotest._models.reference.host import Host, Precision
from autotest._models.reference.optimizing import PlainOptimizer
from autotest._models.reference.passes import DryRun, OutputTensors, Pass, StepInputs, Take
from autotest._models.template import Template
from autotest._models.training import Training
from autotest._oracle.tensors.closeness import epsilon, identical, is_half
from autotest._program.replay import is_inexact
from autotest._proxy.tensors.running import UsageError
from autotest._recording.batches import part_of
from autotest._recording.capture.side_effects import KnownEffects
from autotest._recording.capture.values import tensors_in
from autotest._recording.format import (
    Driver,
    Key,
    Noise,
    Observation,
    Phase,
    Recording,
    Size,
    Status,
    Step,
    TensorId,
    sample_of,
)
from autotest._recording.mesh import ONE_RANK, Coordinates

_PERTURBATIONS = 6
_SMALL_UPDATE = 20  # times the error that its parameter is allowed
_AFTER_FORWARD = (*Stage.LOSS.value, *Stage.BACKWARD.value, *Stage.STATE.value)
_GRADIENTS = (Phase.ACTIVATION_GRADIENT, Phase.EARLY_GRADIENT, Phase.GRADIENT)
_NEVER_WRITTEN_AGAIN = (Phase.GRADIENT, Phase.PARAMETER, Phase.OPTIMIZER)  # until they have been compared
_RESULTS = (Phase.OUTPUT, Phase.ARGUMENT, Phase.LOSS, Phase.ATTRIBUTE, Phase.BUFFER)

P = TypeVar("P", bound=Pass)


def _wider(tensor: torch.Tensor) -> torch.Tensor:
    """Always a new tensor."""
    if not is_inexact(tensor.dtype):
        return tensor.clone()
    if tensor.is_complex():
        return tensor.to(torch.complex128, copy=True)
    return tensor.to(torch.float32 if is_half(tensor.dtype) else torch.float64, copy=True)


_AS_GIVEN, _WIDER = Precision(torch.clone, torch.clone), Precision(_wider, _wider)


@dataclass(frozen=True)
class Outline:
    """What the parallel side has to know of the plain model's step."""

    shapes: dict[str, list[int]]  # of the model's outputs, by path
    layers: list[str]  # the modules with weights of their own, in the order in which they ran
    dropouts: dict[str, float] | None  # see `StepCapture`
    trainable: list[str]
    trains: bool  # some weight gets a gradient
    written: list[str]  # the parameters that forward or backward write to
    buffers: list[str]
    effects: KnownEffects
    generates: bool  # the step returns tokens or the like, and runs no backward
    unreadable: list[list[str]]  # for each result that cannot be compared: whose, its path, and what it is

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Outline":
        return replace(cls(**data), effects=KnownEffects(**data["effects"]))


def _in_first_that_works(precisions: list[Precision], run: Callable[[Precision], P]) -> P:
    """A model may not run in some precision, as with constants in its own dtype. That one is then dropped."""
    while True:
        try:
            return run(precisions[0])
        except Exception as error:
            if len(precisions) == 1 or isinstance(error, UsageError):
                raise
            del precisions[0]


class ReferenceModel(RecordedThresholds):
    """It adds each stage to its recording when asked to. Being alive, it can also answer what-ifs."""

    def __init__(self, host: Host, template: Template, training: Training, alive: Callable[[], None]) -> None:
        """`alive` tells the supervisor that the run is getting on."""
        driver = Driver.SHARED if training.step else Driver.OURS
        self.recording = Recording(template.title, ONE_RANK, driver, dict(template.first_name))
        super().__init__(self.recording)
        self._host, self._template, self._training, self._alive = host, template, training, alive
        self._state = host.start(template)
        self._expected: dict[Phase, dict[TensorId, Expected]] = {}
        self._outputs: dict[TensorId, torch.Tensor] = {}  # the parallel model's, where they were right
        self._gradients: dict[str, torch.Tensor] = {}  # likewise
        self._parts: dict[str, dict[tuple[Phase, TensorId], torch.Tensor]] = {}
        self._usual, self._has_run_backward = 0.0, False
        # Only the precise run has NaN, as where a float64 mask overflows a softmax in float32. What it then
        # chooses or counts is no measure of rounding.
        self._is_spoilt = False
        self._perturbations: Iterator[np.random.Generator] = iter(())  # one for each that is left to try
        self._precise, self._own = [_WIDER, _AS_GIVEN], [_AS_GIVEN]
        if (low := training.compute_dtype) is not None:
            cast = Precision(
                lambda x: x.to(low if x.is_floating_point() else x.dtype, copy=True), torch.clone
            )
            self._own = [cast, replace(_AS_GIVEN, autocast=low)]
        self._optimizers = [PlainOptimizer(host, template, training, how) for how in (_WIDER, _AS_GIVEN)]

    @property
    def _step(self) -> Step:
        return self.recording.steps[-1]

    def start(self) -> None:
        """Record the parameters and buffers before any step."""
        low = self._training.compute_dtype
        for name, first in self._template.first_name.items():
            phase = Phase.PARAMETER if name in self._template.parameters else Phase.BUFFER
            value = self._state.values[first]
            noise = Noise(value.dtype)
            if low and phase == Phase.BUFFER and value.is_floating_point():
                noise.usual, noise.other_dtypes = torch.finfo(low).eps / 2, [low]
            self._expected.setdefault(phase, {})[TensorId(name)] = Expected(value, noise)
        self._publish(Stage.START.value)

    def dry_run(self, batch: Any) -> Outline:
        """Try the next step by itself. That changes nothing, so another batch may be tried instead."""
        self._expected, self._outputs, self._gradients, self._parts = {}, {}, {}, {}
        inputs = StepInputs(self._host, self._template, self._training, self._state, batch, self._alive)

        def run(precision: Precision) -> DryRun:
            (dry := DryRun(inputs, precision)).backward({})
            return dry

        dry = self.last_dry_run = _in_first_that_works(self._own, run)
        self._inputs = replace(inputs, effects=dry.effects, written=dry.written, generates=dry.generates)
        owners = {name.rpartition(".")[0] for name in self._template.parameters}
        return Outline(
            dry.shapes,
            [name for name in dry.watcher.ran if name in owners],
            dry.dropouts if dry.decided else None,
            dry.trainable,
            bool(dry.trained),
            dry.written,
            dry.buffers,
            dry.effects,
            dry.generates,
            [[*key, what] for key, what in dry.unreadable.items()],
        )

    def forward(self, replay: DecisionReplay | None) -> None:
        """Begin the step that was tried last, and record its outputs. A generation has no more to run."""
        dry, self._inputs.replay, self._has_run_backward = self.last_dry_run, replay, False
        self.recording.steps.append(Step(trained=list(dry.trained), changed=[*dry.changed, *dry.written]))
        self._step.arguments, self._step.model_calls = (
            dry.side_effects.signature,
            dry.side_effects.model_calls,
        )
        data = {
            ("", path): Observation({0: [value.detach()]}) for path, value in tensors_in(self._inputs.batch)
        }
        self._step.tensors[Phase.DATA] = data
        self._last = self._run_in_both_precisions()
        if dry.generates:
            self._step.generates, self._step.model_calls = True, self._last.side_effects.model_calls
        self._step.followed = list(replay.followed.values()) if replay else []
        for followed in self._step.followed:
            if followed.status == Status.UNSEEN:
                followed.note = unfollowed_text(self._template.model, followed)

    def backward(self) -> None:
        """Record the loss, the gradients and what the step leaves in the model.

        Each submodule's output is replaced by the parallel model's, which was judged. So a ReLU near zero
        goes the same way on all sides, and the gradients differ only by what backward does.
        """
        if not self._inputs.generates:
            self._has_run_backward = True
            self._last = self._run_in_both_precisions()
        self._state, self._step.trained = self._last.state, list(self._last.trained)

    @property
    def _phases(self) -> Collection[Phase]:
        """Those that a run records now."""
        if self._inputs.generates:
            return (*Stage.FORWARD.value, *_AFTER_FORWARD)
        return _AFTER_FORWARD if self._has_run_backward else Stage.FORWARD.value

    def _run(
        self, precision: Precision, take: Take, moved: Callable[..., Any] = torch.detach, traces: bool = False
    ) -> Pass:
        """As far as the step has come."""
        phases = self._phases

        def take_due(phase: Phase, tensor: TensorId, value: torch.Tensor) -> None:
            if phase in phases:
                take(phase, tensor, value)

        run = Pass(self._inputs, precision, take_due, traces)
        if self._inputs.generates:
            run.backward({})
        elif self._has_run_backward:
            run.backward(self._outputs, moved)
        else:
            run.forward({})
        return run

    def _run_in_both_precisions(self) -> Pass:
        """Returns the run in the model's own."""

        def precisely(precision: Precision) -> Pass:
            self._expected, self._is_spoilt = {}, False
            if self._inputs.replay and not self._has_run_backward:
                self._inputs.replay.forget()
            return self._run(precision, self._keep, traces=True)

        own = precise = _in_first_that_works(self._precise, precisely)
        self._step.flow = precise.watcher.flow
        if self._precise[0] is not self._own[0]:  # else the model runs in no higher one, and `widen` measures
            own = _in_first_that_works(self._own, lambda precision: self._run(precision, self._measure))
        if self._is_spoilt and len(self._precise) > 1:
            del self._precise[0]
            return self._run_in_both_precisions()
        self._note_usual_errors()
        self._publish(self._phases)
        # NumPy's generator, since one of torch's would be taken for the model's own draws.
        self._perturbations = itertools.repeat(np.random.default_rng(0), _PERTURBATIONS)
        return own

    def _keep(self, phase: Phase, tensor: TensorId, value: torch.Tensor) -> None:
        value = value.detach() if phase in _NEVER_WRITTEN_AGAIN else value.detach().clone()
        self._expected.setdefault(phase, {})[tensor] = Expected(value, Noise(value.dtype))

    def _measure(self, phase: Phase, tensor: TensorId, value: torch.Tensor) -> None:
        """Where the two runs parted ways, or this one overflows, the parallel model should do as this one."""
        known = self._expected.get(phase, {}).get(tensor)
        error = error_between(value.detach(), known.value) if known else Size(math.inf, math.inf)
        if error.peak == math.inf:
            if known and phase == Phase.OUTPUT:
                self._is_spoilt |= bool(known.value.isnan().any()) and not value.isnan().any()
            self._keep(phase, tensor, _wider(value.detach()))
            error = Size()
        noise = self._expected[phase][tensor].noise
        noise.own, noise.dtype = error, value.dtype

    def _note_usual_errors(self) -> None:
        def median(phase: Phase) -> float:
            tensors = self._expected.get(phase, {}).values()
            errors = [due.relative(due.noise.own) for due in tensors if due.size.norm and due.noise.own.norm]
            return statistics.median_low(errors or [0])

        self._usual = self._usual if self._has_run_backward else median(Phase.OUTPUT)
        usual = {phase: median(phase) for phase in _GRADIENTS} | {Phase.RETURNED: median(Phase.GRADIENT)}
        low, own = self._training.compute_dtype, {value.dtype for value in self._state.values.values()}
        dtypes = [dtype for dtype in dict.fromkeys([*own, low]) if dtype and dtype.is_floating_point]
        for phase, tensors in self._expected.items():
            for noise in (due.noise for due in tensors.values()):
                noise.usual = usual.get(phase, self._usual)
                noise.other_dtypes = [*dtypes, torch.float32] if low else []
                if noise.dtype == torch.float64:  # a Python float is no more exact than the tensor it is from
                    noise.usual = max([noise.usual, *(epsilon(dtype) / 2 for dtype in dtypes)])

    def _publish(self, phases: Collection[Phase]) -> None:
        for phase in phases:
            observations: dict[Key, Observation] = {}
            for tensor, expected in self._expected.get(phase, {}).items():
                seen = observations.setdefault(tensor.key, Observation({0: []}))
                seen.pieces[0].append(expected.value)
                seen.calls.append(tensor.call)
            self._step.tensors[phase] = observations
            self._step.noise[phase] = {
                tensor: due.noise for tensor, due in self._expected.get(phase, {}).items()
            }

    def widen(self) -> bool:
        """It shows cancellation and kinks."""
        if (generator := next(self._perturbations, None)) is None:
            return False

        def measure(phase: Phase, tensor: TensorId, value: torch.Tensor) -> None:
            if (expected := self._expected.get(phase, {}).get(tensor)) is not None:
                error = error_between(value.detach(), expected.value)
                expected.noise.perturbed |= error if error.peak < math.inf else Size()

        def moved(tensor: torch.Tensor) -> torch.Tensor:
            """Half of the elements go to a neighbouring number. No sign changes, and zeros stay."""
            if not tensor.is_floating_point():
                return tensor
            way = torch.as_tensor(generator.integers(-1, 3, tuple(tensor.shape), dtype=np.int8))
            return torch.nextafter(tensor, tensor * (1 + way * (way < 2))).where(tensor.isfinite(), tensor)

        self._run(replace(self._own[0], nudge=moved), measure, moved)
        return True

    def outputs_with(self, tensor: TensorId, value: torch.Tensor) -> OutputTensors:
        found = self._what_if(self._inputs, lambda run: run.forward({tensor: value}))
        return {output: result for (phase, output), result in found.items() if phase == Phase.OUTPUT}

    def on_part(self, place: Coordinates) -> Mapping[tuple[Phase, TensorId], torch.Tensor]:
        if repr(place) not in self._parts:
            inputs = replace(self._inputs, batch=part_of(self._inputs.batch, place), replay=None)
            self._parts[repr(place)] = self._what_if(inputs, lambda run: run.backward({}))
        return self._parts[repr(place)]

    def _what_if(self, inputs: StepInputs, go: Callable[[Pass], None]) -> dict[tuple[Phase, TensorId], Any]:
        """The model need not take what the user never gave it. With no answer, nothing is excused."""
        found = {}

        def take(phase: Phase, tensor: TensorId, value: torch.Tensor) -> None:
            if phase in _RESULTS:
                found[phase, tensor] = value.detach().clone()

        try:
            go(Pass(inputs, self._precise[0], take))
        except Exception:
            return {}
        return found

    def go_on_from(self, result: StageResult) -> None:
        """Take over the parallel model's tensors where they are right, so that rounding does not add up."""
        if result.stage == Stage.FORWARD:
            self._inputs.terms = {
                row.tensor.path: row.terms
                for row in result.rows
                if not row.name and row.phase == Phase.OUTPUT
            }
        values, loose = {}, dict(self._state.loose)
        for (phase, tensor), value in result.agreed.items() if result.step else ():
            name = self._template.first_name.get(tensor.name, tensor.name)
            if phase == Phase.OUTPUT:
                self._outputs[tensor] = value
            elif phase == Phase.GRADIENT and self._training.optimizer:
                self._gradients[name] = value
            elif phase in (Phase.PARAMETER, Phase.WRITTEN, Phase.BUFFER, Phase.LATE_BUFFER):
                values[name] = value
            elif phase == Phase.ATTRIBUTE and (key := id(self._last.attributes.get(tensor.key))) in loose:
                loose[key] = value.to(loose[key].dtype)
        self._state = replace(self._state, loose=loose).with_values(values)

    def update(self, takes_step: bool) -> None:
        """Take the optimizer's step, and record the weights and the optimizer as it leaves them."""
        gradients = self._gradients_to_step() if takes_step else {}
        self._expected, self._outputs, self._gradients, self._perturbations = {}, {}, {}, iter(())
        if takes_step:
            before, first_name = self._state, self._template.first_name
            self._optimizers[0].step(before, dict(gradients), self._keep)
            self._alive()
            self._state, settings = self._optimizers[1].step(before, gradients, self._measure)
            self._step.optimizers = {0: settings}
            for name in self._template.buffers:
                if not identical(before.values[first_name[name]], self._state.values[first_name[name]]):
                    self._step.changed.append(name)
            for tensor, expected in self._expected.get(Phase.PARAMETER, {}).items():
                name = first_name.get(tensor.name, tensor.name)
                self._keep_small_update(tensor, expected, before.values[name], self._state.values[name])
        self._publish(Stage.UPDATE.value)

    def _gradients_to_step(self) -> dict[str, torch.Tensor]:
        """The parallel model's where they were right. A sparse one has to stay sparse."""
        own = {
            tensor.name: expected.value for tensor, expected in self._expected.get(Phase.GRADIENT, {}).items()
        }
        return {
            name: self._gradients.get(name, own[name]) if sparse is None else sparse
            for name, sparse in self._last.trained.items()
        }

    def _keep_small_update(
        self, tensor: TensorId, expected: Expected, before: torch.Tensor, after: torch.Tensor
    ) -> None:
        """Of the first step only. In a later one, master weights may pay out what they have saved up."""
        if len(self.recording.steps) > 2 or not before.is_floating_point() or before.shape != after.shape:
            return
        if 0 < error_between(before, expected.value).norm < _SMALL_UPDATE * expected.allowed.norm:
            for number, value in enumerate((expected.value, after)):
                update = (sample_of(value).double() - sample_of(before)).to(torch.bfloat16)
                self._keep(Phase.UPDATE, tensor._replace(call=number), update)
