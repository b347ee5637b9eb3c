"""Take the plain and the parallel model through their training steps, and compare after each stage.

In each step the parallel model runs first, since the plain one follows its masks and its routing.
"""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch

from autotest._compare.assembling.layouts import Layouts
from autotest._compare.comparison import Stage, StageResult, compare
from autotest._compare.divergence import BEFORE_STEP
from autotest._compare.rows import Row
from autotest._core.world import world
from autotest._models.drawn import Unfit
from autotest._models.lockstep import Lockstep, Over, as_ours
from autotest._models.losses import OutputSlice, returned_loss
from autotest._models.parallel.locating import Locator
from autotest._models.parallel.model import ParallelModel
from autotest._models.reference.following import DecisionReplay
from autotest._models.reference.host import Host
from autotest._models.reference.model import Outline, ReferenceModel
from autotest._models.summary import Summary
from autotest._models.template import Template, with_own_leaves
from autotest._models.training import STEP, Training, call
from autotest._program.memory import trim_heap
from autotest._proxy.tensors.running import UsageError
from autotest._recording.batches import part_of, rows_of
from autotest._recording.capture.names import mark_stages
from autotest._recording.capture.pieces import LocalPieces, one_term_each
from autotest._recording.capture.step import StepCapture
from autotest._recording.capture.values import frozen_results, map_tensors, tensors_in
from autotest._recording.capture.work import InputReads, WorkDigest
from autotest._recording.format import INPUTS, Key, Phase, Recording, Step
from autotest._recording.mesh import Mesh
from autotest._recording.storage import settings_from_json

_NO_BACKWARD = "step has left no gradient in the plain model; it must run backward, and not the optimizer"


class InputsIgnored(Exception):
    """All ranks raise it together, if a step of the user's has taken its data from elsewhere."""


@dataclass(frozen=True)
class CheckParts:
    """What all runs of one check share."""

    ranks: Lockstep
    mesh: Mesh
    layouts: Layouts
    host: Host
    locator: Locator
    summary: Summary
    reports_all: bool = False  # every kind of weight whose own gradient is wrong, and not only the first
    keeps_tensors: bool = False  # so that the recordings can be saved


class ModelRun:
    """One parallel model and its reference. Every rank runs it, and any finding ends it on all of them."""

    def __init__(self, parts: CheckParts, template: Template, training: Training) -> None:
        self._parts, self._ranks, self._template, self._training = parts, parts.ranks, template, training
        self.reference = ReferenceModel(parts.host, template, training, self._ranks.alive)
        self.recording = Recording(template.title, parts.mesh, training.driver)
        self._results: Iterator[StageResult] = iter(())
        self._pending: list[StageResult] = []  # the result of the start, until the parallel model is settled

    def _record(self, phase: Phase, own: Callable[[], dict[Key, LocalPieces]]) -> None:
        trim_heap(self._template.elements)
        observe = partial(self._ranks.observe, phase.name.lower())
        self.recording.steps[-1].tensors[phase] = self._ranks.comparing(
            self._template.title, lambda: observe(own())
        )

    def _next_result(self) -> dict[str, Any]:
        """On rank 0: compare the stage that both sides have just recorded, and let go of its tensors."""
        result = self._pending.pop() if self._pending else next(self._results)
        self._parts.summary.add(result, self.reference.recording)
        self.reference.go_on_from(result)
        result.agreed.clear()
        for recording in (self.reference.recording, self.recording):
            tensors = recording.steps[result.step].tensors
            for phase in tensors.keys() & set(result.stage.value):
                tensors[phase] = copy.deepcopy(tensors[phase]) if self._parts.keeps_tensors else {}
            if result.stage == Stage.UPDATE and not self._parts.keeps_tensors:
                recording.steps[result.step] = Step()
        remarks = self._parts.locator.remarks
        return {
            "findings": [
                [
                    found.op,
                    found.kind,
                    "\n".join(filter(None, [found.message, remarks.get(found.op)])),
                    found.ranks,
                ]
                for found in result.divergences[: None if self._parts.reports_all else 1]
            ],
            "obstacle": result.obstacle,
        }

    def _end_stage(self) -> None:
        result = self._ranks.on_rank_0(lambda: as_ours(self._next_result))
        trim_heap(self._template.elements)
        if result["obstacle"]:
            raise UsageError(result["obstacle"])
        for finding in result["findings"]:
            self._ranks.report(*finding)
        if result["findings"]:
            raise Over

    def parallelize(self, is_given: bool = True) -> list[Row]:
        """Make the parallel model. Returns on rank 0 the rows of its weights, which `start` then acts on."""
        self._ranks.on_rank_0(self.reference.start)
        self.parallel = self._parts.locator.parallelized(self._template, self._judge_start, is_given)
        if len(self.parallel.parts) != 1 and not self._training.own_step:
            raise UsageError(
                "check_model: parallelize has returned a list of modules, which needs a parallel_step"
            )
        return [row for result in self._pending for row in result.rows]

    def _judge_start(self, parallel: ParallelModel) -> list[Row]:
        self._pending, self.recording.first_names, self.recording.steps = [], parallel.first_names(), [Step()]
        self._record(Phase.PARAMETER, lambda: parallel.weights(self._template.parameters))
        self._record(Phase.BUFFER, lambda: parallel.weights(self._template.buffers))
        self._results = compare(self.reference.recording, self.recording, self.reference, self._parts.layouts)
        self._ranks.on_rank_0(lambda: self._pending.append(as_ours(partial(next, self._results))))
        return [row for result in self._pending for row in result.rows if row.phase == Phase.PARAMETER]

    def start(self) -> None:
        self._end_stage()
        if self._training.optimizer:
            self._ranks.in_parallel("optimizer", partial(self.parallel.make_optimizer, self._training))

    def outline(self, batch: Any) -> Outline:
        tried = self._ranks.on_rank_0(lambda: asdict(self.reference.dry_run(batch)), may_reject=True)
        outline = Outline.from_json(tried)
        for name, path, what in outline.unreadable:
            if not self._parts.layouts.leaves_out(name, path):
                whose = f"the result{path} of {name}" if name else f"the model's output{path}"
                raise UsageError(
                    f"check_model: {whose} is {what}. "
                    f"Return a list, or leave it unchecked with layouts={{{name + path!r}: None}}"
                )
        if not outline.trains and not all(map(self._parts.layouts.leaves_out, outline.trainable)):
            cause = (
                _NO_BACKWARD if self._training.step else "the loss does not depend on any trainable weight"
            )
            raise UsageError(
                f"check_model: {cause}. To check the forward pass alone, "
                "call model.requires_grad_(False) first"
            )
        return outline

    def check_layouts(self) -> None:
        """Each pattern has to match something. Call it after the first `outline`."""
        everyone = self._ranks.share("the plan's own weights", list(self.parallel.extra())).values()
        names = [
            *self._template.modules,
            *self._template.tensors,
            *(name for own in everyone for name in own),
        ]
        keys = [(name, "") for name in names] + ([(BEFORE_STEP, "")] if self._training.before_step else [])
        self._ranks.on_rank_0(
            lambda: self._parts.layouts.check_used([*keys, *self.reference.last_dry_run.keys])
        )

    def step(
        self,
        batch: Any,
        outline: Outline,
        optimizes: bool = True,
        work: WorkDigest | None = None,
        changed: Collection[str] = (),
    ) -> None:
        """Take the step that `outline` was last made for. `work` sees what the parallel model computes.

        `changed` has the paths of inputs that are not the user's. It raises `InputsIgnored` unless both sides
        have read those.
        """
        ranks, parallel, title = self._ranks, self.parallel, self._template.title
        if len(self.recording.steps) == 1 and self._training.own_step:
            everyone = ranks.share("the names of the modules", [member.name for member in parallel.members])
            present = {name for names in everyone.values() for name in names}
            mark_stages(parallel.members, [name for name in outline.layers if name in present])
        self.recording.steps.append(Step())
        leaves = with_own_leaves(batch, lambda leaf: leaf.to(world.device, copy=True))
        ranks.in_parallel(title, parallel.zero_grad)
        before = ranks.comparing(title, parallel.fingerprints)
        capture: StepCapture = ranks.comparing(
            title,
            lambda: StepCapture(
                parallel.members, outline.effects, outline.dropouts, partial(ranks.inside, title), work
            ),
        )
        losses: list[torch.Tensor] = []
        with capture.watching():
            rest = self._forward(capture, outline, leaves, losses, changed)
            self._record_forward(capture, outline, batch)
            self._end_stage()
            ranks.on_rank_0(self.reference.backward)
            rest()
        self._record(Phase.LOSS, lambda: one_term_each({(Phase.LOSS.value, ""): losses} if losses else {}))
        self._end_stage()
        self._record_backward(capture, outline, leaves)
        self._end_stage()
        ranks.comparing(title, capture.side_effects.finish)
        self._record(
            Phase.WRITTEN, lambda: parallel.weights([*outline.written, *parallel.written_since(before)])
        )
        self._record(Phase.ATTRIBUTE, lambda: one_term_each(capture.side_effects.attributes()))
        self._record(Phase.BUFFER, lambda: parallel.weights(outline.buffers))
        self._end_stage()
        self._update(outline, bool(optimizes and outline.trains and self._training.optimizer))
        self._end_stage()

    def _forward(
        self,
        capture: StepCapture,
        outline: Outline,
        leaves: Any,
        losses: list[torch.Tensor],
        changed: Collection[str],
    ) -> Callable[[], None]:
        """Run the parallel step as far as its last forward pass, and return the rest of it.

        So a wrong output is reported as that, and not as the error that it may cause in the loss.
        """
        training, model, count = self._training, self.parallel, self._training.micro_batches
        places = [self._parts.mesh.place(self._ranks.link.rank, number, count) for number in range(count)]
        parts = [map_tensors(torch.clone, part_of(leaves, place)) for place in places]

        def watched(name: str, action: Callable[..., Any], *args: Any) -> Any:
            return self._ranks.in_parallel(name, lambda: capture.run(action, *args))

        def finish(number: int, output: Any) -> None:
            share = OutputSlice(rows_of(parts[number]), places[number], outline.shapes)
            loss = watched(Phase.LOSS.value, training.loss.of, output, share)
            if training.loss.function:
                losses.append(loss.detach().reshape(()) if loss.numel() == 1 else loss.detach())
            watched(
                "backward", lambda: loss.requires_grad and (loss / count if count > 1 else loss).backward()
            )

        if training.own_step:
            result = self._run_own_step(capture, outline, parts[0], changed)
            if outline.generates:
                self._check_lengths(capture)
                returned = {(STEP, path): [value] for path, value in frozen_results(result)}
                self._record(Phase.GENERATED, lambda: one_term_each(returned))
            elif result is not None:
                losses.append(result)
            return lambda: None
        title = self._template.title
        for number in range(count - 1):
            finish(number, watched(title, call, model.parts[0], parts[number]))
        return partial(finish, count - 1, watched(title, call, model.parts[0], parts[-1]))

    def _run_own_step(
        self, capture: StepCapture, outline: Outline, batch: Any, changed: Collection[str]
    ) -> Any:
        """Returns the loss, or all that a generation returns."""
        own_step, name, reads = self._training.own_step, self._training.own_step_name, InputReads(batch)
        assert own_step is not None

        def run() -> Any:
            with reads if changed else nullcontext():
                result = capture.run(own_step, self.parallel.returned, batch)
                return result if outline.generates else returned_loss(result, name)

        def when() -> str:
            calls = capture.side_effects.model_calls
            return f"that was after {calls} call(s) of the model" if calls else "that was in the prefill"

        result = self._ranks.in_parallel(name, run, when if outline.generates else str)
        if changed:
            plain = self._ranks.on_rank_0(lambda: list(self.reference.last_dry_run.reads.paths))
            everyone = self._ranks.share("the inputs that were read", list(reads.paths)).values()
            if not set(changed) <= set(plain) & {path for paths in everyone for path in paths}:
                raise InputsIgnored
        return result

    def _check_lengths(self, capture: StepCapture) -> None:
        """The plain side goes on until all rows have ended, and a rank only until its own have."""
        mesh, own = self._parts.mesh, [capture.side_effects.model_calls, capture.decision_count]
        by_role: dict[tuple[int, ...], list[int]] = {}
        for rank, counts in self._ranks.share("the length of the generation", own).items():
            role = tuple(index for axis, index in mesh.place(rank) if not axis.splits_batch)
            if by_role.setdefault(role, counts) != counts:
                raise Unfit(
                    "check_model: the ranks that share the batch have generated different numbers of tokens, "
                    "which one plain run cannot match. Fix the number, as with min_new_tokens"
                )

    def _record_forward(self, capture: StepCapture, outline: Outline, batch: Any) -> None:
        """And run the plain model's forward pass, with the decisions that the parallel one has made."""
        step, effects = self.recording.steps[-1], capture.side_effects
        own = [list(capture.watcher.ran), effects.signature, effects.model_calls]
        ran, signatures, calls = zip(*self._ranks.share("the modules that ran", own).values(), strict=True)
        step.arguments = next((signature for signature in signatures if signature is not None), None)
        step.model_calls, replay = max(calls), None
        if outline.generates:
            self._record(Phase.OUTPUT, capture.outputs)
        if outline.dropouts is not None:
            self._record(Phase.DRAW, capture.outcomes)
            self._record(Phase.SCORES, capture.guides)
        if outline.dropouts is not None and self._ranks.link.rank == 0:
            replay = DecisionReplay(
                self._parts.mesh,
                rows_of(batch),
                step.tensors[Phase.DRAW],
                step.tensors[Phase.SCORES],
                {name for names in ran for name in names},
                self.reference.last_dry_run.decided,
                step.tensors.get(Phase.OUTPUT),
            )
        self._ranks.on_rank_0(lambda: self.reference.forward(replay))
        self._record(Phase.ARGUMENT, lambda: one_term_each(effects.arguments()))
        if not outline.generates:  # as late as possible, since rank 0 gets those of all ranks
            self._record(Phase.OUTPUT, capture.outputs)

    def _record_backward(self, capture: StepCapture, outline: Outline, leaves: Any) -> None:
        """`before_step` may finish the gradients, as by an all-reduce, so they count as it leaves them."""
        parallel, training = self.parallel, self._training
        if training.parallel_step and outline.trains:
            ran = bool(capture.watcher.gradients) or parallel.has_gradients()
            if not any(self._ranks.share("the backward pass", ran).values()):
                raise UsageError("check_model: parallel_step ran no backward pass on any rank")
        given = {
            ("", INPUTS + path): [leaf.grad] for path, leaf in tensors_in(leaves) if leaf.grad is not None
        }
        self._record(Phase.ACTIVATION_GRADIENT, lambda: capture.gradients() | one_term_each(given))
        if outline.trains and (before_step := training.before_step):
            self._record(Phase.EARLY_GRADIENT, partial(parallel.gradients, outline.trainable))
            returned = self._ranks.in_parallel(BEFORE_STEP, lambda: before_step(parallel.returned))
            self._record(
                Phase.RETURNED,
                lambda: one_term_each(
                    {(BEFORE_STEP, path): [value] for path, value in frozen_results(returned)}
                ),
            )
        self._record(Phase.GRADIENT, partial(parallel.gradients, outline.trainable if outline.trains else []))

    def _update(self, outline: Outline, takes_step: bool) -> None:
        ranks, parallel, step = self._ranks, self.parallel, self.recording.steps[-1]
        ranks.on_rank_0(partial(self.reference.update, takes_step))
        if not takes_step:
            step.tensors[Phase.PARAMETER] = {}
            return
        own = ranks.in_parallel("optimizer", parallel.step_optimizer)
        everyone = ranks.share("the optimizer's settings", own and asdict(own))
        step.optimizers = {
            rank: settings_from_json(settings) for rank, settings in everyone.items() if settings
        }
        self._record(Phase.OPTIMIZER, parallel.optimizer_state)
        self._record(Phase.LATE_BUFFER, lambda: parallel.weights(outline.buffers))
        self._record(Phase.PARAMETER, lambda: parallel.weights(self._template.parameters))
