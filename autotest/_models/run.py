"""Take the plain and the parallel model through their training steps, and compare after each phase.

In each step the parallel model runs first, since the plain one follows its masks and its routing.
"""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from autotest._models.batches import call, map_tensors, part_of, rows_of, tensors_in
from autotest._models.copies import Template, with_own_leaves
from autotest._models.judging import Judge
from autotest._models.layouts import Layouts
from autotest._models.locating import Plan, parallelized
from autotest._models.lockstep import Held, Lockstep, Over
from autotest._models.losses import returned_loss
from autotest._models.mesh import Mesh
from autotest._models.names import mark_stages
from autotest._models.observations import BUFFER, EARLY_GRADIENT, GRADIENT, INPUTS, LOSS, PARAMETER, Key
from autotest._models.plain import Outline, Plain
from autotest._models.recording import Recording
from autotest._models.training import Training
from autotest._models.verdicts import Verdict, Verdicts
from autotest._proxy.running import UsageError
from autotest._world import world

_NO_BACKWARD = "step has left no gradient in the plain model; it must run backward, and not the optimizer"


class ModelRun:
    """The training loop of `check_model`. Every rank runs it, and any finding ends it on all of them."""

    def __init__(
        self, ranks: Lockstep, template: Template, mesh: Mesh, layouts: Layouts, training: Training
    ) -> None:
        self.ranks, self.template, self.training = ranks, template, training
        self.mesh, self.layouts = mesh, layouts
        self.title = type(template.model).__name__
        self.plain = Plain(template, training, ranks.alive)
        self.judge = Judge(ranks, self.plain, mesh, layouts, self.title)
        self.verdicts = Verdicts(self.plain, layouts, self.title, self._untied)
        self._optimizer: Any = None

    def report(self, passed: bool) -> dict[str, Any]:
        """It is whole on rank 0 only."""
        template = self.template
        sizes = {
            name: each.numel() for name, each in template.distinct.items() if name in template.parameters
        }
        return {
            "model": self.title,
            "mesh": self.mesh.sizes,
            "passed": passed,
            "framework": f"torch {torch.__version__.partition('+')[0]}",
            "trainable_elements": sum(size for name, size in sizes.items() if name in template.trainable),
            "compared_elements": sum(self.verdicts.compared.values()),
            "parameters": len(sizes),
            "split_parameters": len(self.judge.split),
            "elements": sum(sizes.values()),
            "split_elements": sum(sizes[name] for name in self.judge.split),
            "batch_axes": [axis.name for axis in self.mesh.axes if axis.splits_batch and axis.size > 1],
            "layers": self.verdicts.table(),
        }

    def _untied(self, name: str) -> set[str]:
        return set(self.template.names_of(name)) - self.parallel.ties_of(name) - {name}

    def _decide(self, verdict: Callable[[], Verdict | None]) -> None:
        if found := self.ranks.on_rank_0(lambda: (each := verdict()) and asdict(each)):
            for each in [found, *found["others"]] if self.training.reports_all else [found]:
                self.ranks.report(each["op"], each["kind"], each["message"], each["ranks"])
            raise Over

    def start(self, plan: Plan) -> None:
        self.ranks.on_rank_0(self.plain.expect_as_given)
        self.parallel, rows = parallelized(self.ranks, self.judge, self.template, plan)
        if len(self.parallel.parts) != 1 and not self.training.own_step:
            raise UsageError(
                "check_model: parallelize has returned a list of modules, which needs a parallel_step"
            )
        self._decide(lambda: self.verdicts.weights(rows))
        buffers = self.judge.weights(BUFFER, self.parallel.weights)
        self._decide(lambda: self.verdicts.weights(buffers))
        if make := self.training.optimizer:
            own = [*dict.fromkeys(each for part in self.parallel.parts for each in part.parameters())]
            self._optimizer = self.ranks.in_parallel("optimizer", lambda: make(iter(own)) if own else None)

    def step(self, batch: Any) -> None:
        judge, verdicts = self.judge, self.verdicts
        judge.begin_step(batch)
        outline = Outline(**self.ranks.on_rank_0(lambda: asdict(self.plain.rehearse(batch))))
        self._check_outline(outline)
        recording = Recording(outline.decides, outline.dropouts, partial(self.ranks.inside, self.title))
        leaves = with_own_leaves(batch, lambda each: each.to(world.device, copy=True))
        losses: list[torch.Tensor] = []
        with recording.watcher.watching(self.parallel.members):
            self.ranks.in_parallel(self.title, self.parallel.zero_grad)
            rest = self._forward(recording, outline, leaves, losses)
            judge.follow(recording, outline.decides, batch)
            outputs = judge.outputs(recording.outputs)
            self._decide(lambda: verdicts.outputs(outputs))
            self.ranks.on_rank_0(self.plain.backward)
            rest()
        rows = judge.loss(lambda: {(LOSS, ""): Held([[each] for each in losses])} if losses else {})
        self._decide(lambda: verdicts.loss(rows))
        self._gradients(recording, outline, leaves)
        buffers = judge.weights(BUFFER, self.parallel.weights)
        self._decide(lambda: verdicts.weights(buffers))
        if outline.trains and self.training.optimizer:
            self.ranks.on_rank_0(self.plain.step)
            self.ranks.in_parallel("optimizer", lambda: self._optimizer and self._optimizer.step())
            parameters = judge.weights(PARAMETER, self.parallel.weights)
            self._decide(lambda: verdicts.weights(parameters))

    def _check_outline(self, outline: Outline) -> None:
        if not outline.trains and not all(map(self.layouts.leaves_out, self.template.trainable)):
            cause = _NO_BACKWARD if self.training.step else "the loss does not depend on any trainable weight"
            raise UsageError(
                f"check_model: {cause}. To check the forward pass alone, "
                "call model.requires_grad_(False) first"
            )
        if self.judge.step > 1:
            return
        own = [[each.name for each in self.parallel.members], list(self.parallel.extra())]
        everyone = self.ranks.share("the names of the modules", own).values()
        present, extra = ({name for each in everyone for name in each[at]} for at in range(2))
        names = [(name, "") for name in (*self.template.modules, *self.template.tensors, *extra)]
        self.ranks.on_rank_0(lambda: self.layouts.check_used([*names, *self.plain.rehearsal.watcher.counts]))
        if self.training.own_step:
            mark_stages(self.parallel.members, [name for name in outline.layers if name in present])

    def _forward(
        self, recording: Recording, outline: Outline, leaves: Any, losses: list[torch.Tensor]
    ) -> Callable[[], None]:
        """Run the parallel step as far as its last forward pass, and return the rest of it.

        So a wrong output is reported as that, and not as the error that it may cause in the loss.
        """
        training, model, count = self.training, self.parallel, self.training.micro_batches

        def watched(name: str, action: Callable[..., Any], *args: Any) -> Any:
            return self.ranks.in_parallel(name, lambda: recording.run(action, *args))

        def part(number: int) -> Any:
            return map_tensors(
                torch.clone, part_of(leaves, self.mesh.place(self.ranks.link.rank, number, count))
            )

        def finish(number: int, output: Any) -> None:
            place = self.mesh.place(self.ranks.link.rank, number, count)
            loss = watched(LOSS, training.loss.of, output, outline.shapes, place, rows_of(part(number)))
            losses.append(loss.detach().reshape(()) if loss.numel() == 1 else loss.detach())
            watched(
                "backward", lambda: loss.requires_grad and (loss / count if count > 1 else loss).backward()
            )

        if own_step := training.own_step:
            name = training.own_step_name
            loss = watched(name, lambda: returned_loss(own_step(model.returned, part(0)), name))
            losses.extend([] if loss is None else [loss])
            return lambda: None
        for number in range(count - 1):
            finish(number, watched(self.title, call, model.parts[0], part(number)))
        return partial(finish, count - 1, watched(self.title, call, model.parts[0], part(count - 1)))

    def _gradients(self, recording: Recording, outline: Outline, leaves: Any) -> None:
        """`before_step` may finish the gradients, as by an all-reduce, so they count as it leaves them."""
        judge, parallel, training = self.judge, self.parallel, self.training
        if training.parallel_step and outline.trains:
            ran = bool(recording.watcher.gradients) or parallel.has_gradients()
            if not any(self.ranks.share("the backward pass", ran).values()):
                raise UsageError("check_model: parallel_step ran no backward pass on any rank")

        def of_activations() -> dict[Key, Held]:
            given = {path: leaf.grad for path, leaf in tensors_in(leaves) if leaf.grad is not None}
            return recording.gradients() | {
                ("", INPUTS + path): Held([[each]]) for path, each in given.items()
            }

        activations, early = judge.activation_gradients(of_activations), []
        if outline.trains and (before_step := training.before_step):
            early = judge.weights(EARLY_GRADIENT, parallel.gradients)
            self.ranks.in_parallel("before_step", lambda: before_step(parallel.returned))
        rows = judge.weights(GRADIENT, parallel.gradients)
        self._decide(lambda: self.verdicts.gradients(activations, early, rows))
