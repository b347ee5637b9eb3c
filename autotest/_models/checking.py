"""The runs of one check: first with the user's weights and batches, and then with those that reveal more."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from autotest._draw.seeds import rewinding
from autotest._models.drawn import Unfit
from autotest._models.losses import Loss, Reach
from autotest._models.parallel.locating import PlanDeclined
from autotest._models.reference.model import Outline
from autotest._models.revealing import (
    NewInputs,
    moved_weights,
    not_carried_over,
    unused_tokens,
    varied_input,
    with_idle_clipping,
    with_inputs,
)
from autotest._models.run import CheckParts, InputsIgnored, ModelRun
from autotest._models.template import Template
from autotest._models.training import Training
from autotest._program.memory import reclaim
from autotest._recording.capture.work import Lookup, WorkDigest
from autotest._recording.format import Recording

_NAMED = 3


def _listed(names: Collection[str]) -> str:
    first = ", ".join(list(names)[:_NAMED])
    return f"{first} and {len(names) - _NAMED} more" if len(names) > _NAMED else first


class ModelCheck:
    """Every rank makes the same calls to it. They raise `Over` at a finding."""

    def __init__(
        self, parts: CheckParts, template: Template, training: Training, batches: Sequence[Any]
    ) -> None:
        self._parts, self._template, self._training, self._batches = parts, template, training, batches
        self._ranks, self._summary = parts.ranks, parts.summary
        self._steps = 0  # that the user has asked for
        self._lookups: dict[str, Lookup] = {}
        self._moved: dict[str, torch.Tensor] = {}  # rank 0's values count
        self.recordings: list[Recording] = []  # of the first run: the reference's, and the parallel model's

    def run_as_given(self, steps: int) -> None:
        """Each batch is taken `steps` times."""
        ranks, mesh, coverage = self._ranks, self._parts.mesh, self._summary.coverage
        run = ModelRun(self._parts, self._template, self._training)
        self._steps = steps * len(self._batches)
        self.recordings = [run.reference.recording, run.recording]
        with rewinding():
            run.parallelize()
            run.start()
            is_alone = all(size == 1 for size in mesh.sizes.values())
            is_split = is_alone or mesh.batch_axes or ranks.on_rank_0(lambda: bool(coverage.split))
            work = None if is_split else WorkDigest()
            for number, batch in enumerate([*self._batches] * steps):
                self._summary.steps = number + 1
                outline = run.outline(batch)
                if number == 0:
                    run.check_layouts()
                    self._lookups = run.reference.last_dry_run.lookups.found if ranks.link.rank == 0 else {}
                run.step(batch, outline, work=work)
        if work and len(set(ranks.share("what each rank has computed", work.digest).values())) == 1:
            raise Unfit(
                f"check_model: the plan splits nothing. Each rank of the mesh {mesh.sizes} holds all weights "
                "and computes the same numbers, so no parallelism was checked. See that the plan's names "
                "match the model's modules. If the ranks are to share the batch, name their axis in "
                "data_parallel"
            )
        if step := ranks.on_rank_0(lambda: coverage.step_without_numbers):
            raise Unfit(
                f"check_model: in step {step} no output of the plain model is finite, so none was compared"
            )

    def run_with_revealing_inputs(self) -> None:
        """One step with the constant weights moved, and some with inputs that the batches do not have."""
        template, training, summary, mesh = self._template, self._training, self._summary, self._parts.mesh
        places = [
            mesh.place(rank, number, training.micro_batches)
            for rank in range(mesh.size)
            for number in range(training.micro_batches)
        ]

        def choose() -> list[Any]:
            self._moved = moved_weights(template, summary.found - summary.changed)
            dtypes = {training.compute_dtype, *(values.dtype for values in template.values.values())}
            shrinks = summary.was_rescaled and torch.float16 not in dtypes
            tokens = unused_tokens(self._batches, self._lookups, mesh, places)
            added = [(ids, "token ids that the batches do not have") for ids in tokens]
            if numbers := varied_input(self._batches[0]):
                added.append((numbers, "random numbers in place of the constant input"))
            return [list(self._moved), added, shrinks, summary.has_summed_state]

        names, added, shrinks, doubts_a_sum = self._ranks.on_rank_0(choose)
        self._moved = {name: self._moved.get(name, template.values[name]) for name in names}
        changes = []
        if shrinks and training.before_step:
            training = replace(training, before_step=with_idle_clipping(training.before_step))
            changes.append("the gradients scaled down ahead of before_step, so that no clipping acts")
        if doubts_a_sum and self._steps == 1:  # a count may be a position too, which only the next step uses
            added = [({}, ""), ({}, "a second step, since the first has left state that is a sum"), *added]
        elif changes or self._moved:
            added = [({}, ""), *added]
        self._run_with(training, changes, added)

    def require_coverage(self) -> None:
        """A check that could not look is no pass. Another loss may still find the fault behind the user's."""
        coverage, training = self._summary.coverage, self._training
        gap, is_behind_loss = self._ranks.on_rank_0(lambda: [coverage.gap(), coverage.is_blinded_by_loss])
        if is_behind_loss and not training.own_step:
            change = "the outputs under random weights as the loss, since the given one hides the gradients"
            self._run_with(replace(training, loss=Loss(reach=Reach.OTHERS)), [change], [({}, "")])
        if gap:
            raise Unfit(f"check_model: {gap}")

    def _run_with(self, training: Training, changes: list[str], added: list[tuple[NewInputs, str]]) -> None:
        """`changes` say how `training` differs from the user's. Each `added` step has such a text too."""
        reclaim(self._template.elements)  # the earlier run's model has cycles
        with rewinding():
            if (
                run := self._parallelized(training, is_needed=bool(changes) or any(text for _, text in added))
            ) is None:
                return
            if self._moved:
                changes = [f"the constant weights moved ({_listed(self._moved)})", *changes]
            self._set_remark(changes)
            run.start()
            for number, (new, change) in enumerate(added):
                batch = with_inputs(self._batches[0], new)
                if (outline := self._ranks.on_rank_0(partial(self._tried, run, batch))) is None:
                    continue
                noted = [*changes, change] if change else changes
                self._set_remark(noted)
                try:
                    # Only the last updates the weights, so that the reference keeps no further copy of them.
                    optimizes = bool(changes) and number == len(added) - 1
                    run.step(batch, Outline.from_json(outline), optimizes, changed=new)
                except InputsIgnored:
                    self._note("no other inputs were tried, since a step does not read those that it gets")
                    break
                for text in noted:
                    self._note(f"it also ran with {text}")
        self._ranks.remark = ""

    def _parallelized(self, training: Training, is_needed: bool) -> ModelRun | None:
        """A run from the moved weights, as far as the plan carries them over."""
        while self._moved or is_needed:
            run = ModelRun(self._parts, self._template.with_values(self._moved), training)
            try:
                rows = run.parallelize(is_given=not self._moved)
            except PlanDeclined as error:
                kept, why = list(self._moved), f"raised {error}"
            else:
                find = partial(not_carried_over, rows, run.recording, self._template, self._moved)
                kept, why = self._ranks.on_rank_0(find), "sets them itself"
            if not kept:
                return run
            self._note(f"the constant weights {_listed(kept)} were not moved, since parallelize {why}")
            self._moved = {name: values for name, values in self._moved.items() if name not in kept}
        return None

    def _tried(self, run: ModelRun, batch: Any) -> dict[str, Any] | None:
        """On rank 0: the outline, unless the plain model does not take what we have made up."""
        try:
            outline = run.reference.dry_run(batch)
        except Exception as error:
            self._note(f"an added step was left out, since the plain model raised {error!r:.200}")
            return None
        if not run.reference.last_dry_run.has_finite_gradients:
            self._note("an added step was left out, since the plain model's gradients were not finite")
            return None
        return asdict(outline)

    def _set_remark(self, changes: list[str]) -> None:
        text = f"the given weights and batches hide this; it shows with {', and '.join(changes)}"
        self._ranks.remark = text if changes else ""

    def _note(self, text: str) -> None:
        if text not in self._summary.notes:
            self._summary.notes.append(text)
