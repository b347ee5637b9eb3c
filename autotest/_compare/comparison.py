"""`compare`, which goes through two recordings in the order of cause and effect."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum

import torch

from autotest._compare import origins
from autotest._compare.activations import Activations
from autotest._compare.assembling.layouts import Layouts
from autotest._compare.divergence import Divergence, divergence
from autotest._compare.generation import generation_rows, parted_tokens
from autotest._compare.gradients import Backward
from autotest._compare.optimizers import optimizer_rows
from autotest._compare.outputs import output_rows
from autotest._compare.pairing import StepPair
from autotest._compare.results import StepResults
from autotest._compare.rows import LEFT_OUT, Row
from autotest._compare.symptoms import MeanOfMeans, MissingReduction, Scaled
from autotest._compare.thresholds import Thresholds
from autotest._compare.weights import Weights
from autotest._recording.format import Phase, Recording, Status, TensorId


class Stage(Enum):
    """The phases that are judged together. A recording has finished a stage once it has the last of them."""

    START = (Phase.PARAMETER, Phase.BUFFER)
    FORWARD = (Phase.DRAW, Phase.SCORES, Phase.ARGUMENT, Phase.GENERATED, Phase.OUTPUT)
    LOSS = (Phase.LOSS,)
    BACKWARD = (Phase.ACTIVATION_GRADIENT, Phase.EARLY_GRADIENT, Phase.RETURNED, Phase.GRADIENT)
    STATE = (Phase.WRITTEN, Phase.ATTRIBUTE, Phase.BUFFER)
    UPDATE = (Phase.OPTIMIZER, Phase.UPDATE, Phase.LATE_BUFFER, Phase.PARAMETER)


@dataclass
class StageResult:
    """What one stage of one step has shown."""

    step: int
    stage: Stage
    rows: list[Row]
    divergences: list[Divergence] = field(
        default_factory=list
    )  # the first, and any that do not follow from it
    obstacle: str = ""  # why the runs cannot be lined up
    # The run's own tensors, where they are right. A live reference goes on from them.
    agreed: dict[tuple[Phase, TensorId], torch.Tensor] = field(default_factory=dict)
    # The gradients were multiples or terms of the right ones until `before_step`, which may hide that.
    was_rescaled: bool = False


def compare(
    expected: Recording, actual: Recording, thresholds: Thresholds, layouts: Layouts | None = None
) -> Iterator[StageResult]:
    """Yield the result of each stage, up to the first divergence or the end. Neither recording is changed.

    A stage is read only when its result is asked for. So a live run can record a stage, take its result, and
    let go of its tensors, while two stored runs are compared by one loop.
    """
    comparison = _Comparison(actual)
    for number in itertools.count():
        pair = StepPair(expected, actual, number, thresholds, layouts or Layouts({}, actual.mesh))
        for stage in list(Stage)[1:] if number else [Stage.START]:
            ended = [not _has_finished(recording, number, stage) for recording in (expected, actual)]
            if all(ended):
                return
            if any(ended):
                whose = "the reference" if ended[0] else "the run under test"
                yield StageResult(
                    number, stage, [], obstacle=f"the recording of {whose} ends in step {number}"
                )
                return
            result = comparison.judge(pair, stage)
            for row in result.rows:
                if row.assembled is not None and row.status != Status.WRONG:
                    result.agreed[row.phase, row.tensor] = row.assembled
                row.assembled = None
            yield result
            if result.divergences or result.obstacle:
                return


def _has_finished(recording: Recording, number: int, stage: Stage) -> bool:
    return number < len(recording.steps) and stage.value[-1] in recording.steps[number].tensors


class _Comparison:
    """What the earlier stages have taught about the run: how its weights lie, and this step's outputs."""

    def __init__(self, run: Recording) -> None:
        self._weights = Weights(run.mesh)
        self._lost: dict[str, str] = {}  # why a parameter was not found

    def judge(self, pair: StepPair, stage: Stage) -> StageResult:
        method = {
            Stage.START: self._start,
            Stage.FORWARD: self._forward,
            Stage.LOSS: self._loss,
            Stage.BACKWARD: self._backward,
            Stage.STATE: self._state,
            Stage.UPDATE: self._update,
        }[stage]
        method(pair, result := StageResult(pair.number, stage, []))
        return result

    def _start(self, pair: StepPair, result: StageResult) -> None:
        result.rows = [row for phase in Stage.START.value for row in self._weights.rows(pair, phase)]
        self._lost = {row.name: row.note for row in result.rows if row.status == Status.UNCOMPARED}
        if wrong := origins.first_wrong(result.rows):
            result.divergences = [divergence(pair, wrong, wrong)]

    def _forward(self, pair: StepPair, result: StageResult) -> None:
        self._activations = Activations(pair)
        self._results = StepResults(pair, self._activations)
        rows = generation_rows if pair.expected.generates else output_rows
        result.rows = rows(pair, self._activations, self._results)
        self._outputs = [row for row in result.rows if row.phase != Phase.ARGUMENT]
        wrong = origins.first_wrong(result.rows)
        if pair.expected.generates and (sample := parted_tokens(result.rows, wrong)):
            result.divergences = [divergence(pair, sample, wrong or sample)]
        else:
            self._blame_forward(pair, result, wrong)

    def _loss(self, pair: StepPair, result: StageResult) -> None:
        result.rows = list(self._results.loss())
        wrong = origins.first_wrong(result.rows)
        is_vouched_for = pair.expected.trained or any(row.status == Status.RIGHT for row in result.rows)
        self._blame_forward(pair, result, wrong if wrong or is_vouched_for else self._unsettled(pair))

    def _unsettled(self, pair: StepPair) -> Row | None:
        """With no loss and no gradient to tell, whatever the step got from the model has to be right."""
        flow = pair.expected.flow
        outputs = [row for row in self._outputs if row.phase == Phase.OUTPUT and row.tensor in flow.nodes]
        outermost = [row for row in outputs if flow.node(row.tensor).caller is None]
        return next((row for row in outermost if row.status != Status.RIGHT and row.note != LEFT_OUT), None)

    def _blame_forward(self, pair: StepPair, result: StageResult, wrong: Row | None) -> None:
        if wrong is None:
            return
        if wrong.status == Status.UNSEEN:
            result.obstacle = wrong.note
            return
        is_own = isinstance(wrong.symptom, MeanOfMeans) or wrong.phase in (Phase.DRAW, Phase.ARGUMENT)
        suspects = [row for row in self._outputs if not (pair.expected.generates and row.phase == Phase.DRAW)]
        origin = wrong if is_own else origins.origin_in_forward(suspects, wrong, pair.expected.flow)
        result.rows.append(origin)
        result.divergences = [divergence(pair, origin, wrong)]

    def _backward(self, pair: StepPair, result: StageResult) -> None:
        backward = Backward(pair, self._activations, self._weights, self._results)
        result.rows, result.divergences = backward.conclude(self._outputs, self._lost)
        symptoms = [row.symptom for row in backward.early if row.status == Status.WRONG]
        result.was_rescaled = bool(symptoms) and all(
            isinstance(s, Scaled | MissingReduction) for s in symptoms
        )

    def _state(self, pair: StepPair, result: StageResult) -> None:
        result.rows = [
            *self._weights.rows(pair, Phase.BUFFER),
            *self._results.attributes(),
            *self._weights.rows(pair, Phase.WRITTEN),
        ]
        if wrong := origins.first_wrong(result.rows):
            result.divergences = [divergence(pair, wrong, wrong)]

    def _update(self, pair: StepPair, result: StageResult) -> None:
        """A wrong weight is the finding, with its cause. A fault of the optimizer may not show in one yet."""
        optimizer = optimizer_rows(pair, self._weights)
        parameters = self._weights.rows(pair, Phase.PARAMETER)
        result.rows = [*optimizer, *parameters, *self._weights.rows(pair, Phase.LATE_BUFFER)]
        if wrong := origins.first_wrong(parameters):
            causes = [row for row in optimizer if row.name in pair.reference.names_of(wrong.name)]
            result.divergences = [divergence(pair, wrong, wrong, origins.first_wrong(causes))]
        elif wrong := origins.first_wrong(result.rows):
            result.divergences = [divergence(pair, wrong, wrong)]
