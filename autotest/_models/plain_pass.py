"""One run of a new copy of the plain model through one step."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from autotest._draw.seeds import rewinding
from autotest._models.batches import call, map_tensors, rows_of, tensors_in
from autotest._models.copies import Template, with_own_leaves
from autotest._models.decisions import Deciding, Decision
from autotest._models.errors import error_between
from autotest._models.following import Follower, scores_of, unseen_text
from autotest._models.internals import in_backward
from autotest._models.losses import checked_loss, returned_loss
from autotest._models.names import members
from autotest._models.observations import (
    ACTIVATION_GRADIENT,
    BUFFER,
    EARLY_GRADIENT,
    GRADIENT,
    INPUTS,
    LOSS,
    OUTPUT,
    Key,
    Spot,
)
from autotest._models.training import Training
from autotest._models.watching import Watcher
from autotest._program.autocast import reference_autocast
from autotest._program.replay import overwrite
from autotest._proxy.running import UsageError

Take = Callable[[str, Spot, torch.Tensor], None]
Convert = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Precision:
    """How a run makes its own tensors from the kept ones."""

    convert: Convert  # parameters and inputs
    convert_buffer: Convert
    autocast: torch.dtype | None = None
    nudge: Convert = torch.detach  # moves the parameters by a rounding


class Pass:
    """Call one of `rehearse`, `forward` and `backward`. What stays afterwards holds no copy of the model."""

    def __init__(
        self,
        template: Template,
        state: Mapping[str, torch.Tensor],
        training: Training,
        batch: Any,
        precision: Precision,
        follower: Follower | None,
        alive: Callable[[], None],
    ) -> None:
        self._template, self._state, self._training, self._precision = template, state, training, precision
        self._follower, self._alive = follower, alive
        self._leaves = with_own_leaves(batch, precision.convert)
        self.shapes: dict[str, list[int]] = {}
        self.decided: list[tuple[list[str], str]] = []  # the running modules, and the label
        self.dropouts: dict[str, float] = {}
        self.trains = False
        self.order: dict[Spot, int] = {}  # of the outputs and decisions
        self.times: dict[str, float] = {}  # when backward finished each weight, on the watcher's clock
        self.has_gradient: dict[str, torch.Tensor | None] = {}  # by first name; the gradient if it is sparse
        self.changed: dict[str, torch.Tensor] = {}  # the buffers, and any weight that the step wrote to
        self._decisions = Counter[Key]()
        self._log: list[tuple[str, torch.Tensor, torch.Tensor]] = []  # for a checkpoint's recomputation
        self._take: Take = lambda phase, spot, tensor: None

    def rehearse(self) -> None:
        def see(spot: Spot, tensor: torch.Tensor) -> None:
            self.order[spot] = len(self.order)
            self.shapes |= {spot.path: list(tensor.shape)} if not spot.name else {}

        training = self._training
        with self._running(see, Deciding(self._note, self._refuse)) as model:
            if training.step:
                returned_loss(training.step(model, self._batch()), "step")
                self.trains = any(each.grad is not None for each in model.parameters())
                return
            output = call(model, self._batch())
            if not self.shapes:
                raise UsageError(
                    "check_model: the model's output has no tensor, so there is nothing to compare"
                )
            if training.parallel_step and training.loss.is_made_up(output):
                raise UsageError(
                    "check_model: with parallel_step, the plain side needs the same loss; give loss or step"
                )
            self.trains = self._loss(output).requires_grad and bool(self._template.trainable)

    def forward(self, take: Take) -> None:
        def see(spot: Spot, tensor: torch.Tensor) -> None:
            self.order[spot] = len(self.order)
            take(OUTPUT, spot, tensor)

        self._take = take
        with self._running(see, Deciding(self._follow) if self._follower else None) as model:
            (self._training.step or call)(model, self._batch())

    def backward(self, take: Take, outputs: Mapping[Spot, torch.Tensor], moved: Convert) -> None:
        """`outputs` take the place of the model's own."""

        def see(spot: Spot, tensor: torch.Tensor) -> None:
            if spot in outputs and not tensor.is_leaf and outputs[spot].shape == tensor.shape:
                overwrite(tensor, moved(outputs[spot]))

        with self._running(see, Deciding(self._follow) if self._follower else None, True) as model:
            parameters = {name: model.get_parameter(name) for name in self._template.trainable}
            if (loss := self._step_timed(model, parameters)) is not None:
                take(LOSS, Spot(LOSS), loss)
        for spot in sorted(self.watcher.gradients, key=self.watcher.flow.times.__getitem__):
            first, *others = self.watcher.gradients.pop(spot).values()
            take(ACTIVATION_GRADIENT, spot, sum(others, first))
        for path, leaf in tensors_in(self._leaves):
            if leaf.grad is not None:
                take(ACTIVATION_GRADIENT, Spot("", INPUTS + path), leaf.grad)
        parameters = {name: parameters[name] for name in sorted(parameters, key=self.times.__getitem__)}
        if any(each.grad is not None for each in parameters.values()):
            if before_step := self._training.before_step:
                _take_gradients(parameters, partial(take, EARLY_GRADIENT))
                before_step(model)
            _take_gradients(parameters, partial(take, GRADIENT))
        for name, buffer in model.named_buffers(remove_duplicate=False):
            take(BUFFER, Spot(name), buffer)
        self._note_changes(model)

    def _batch(self) -> Any:
        return map_tensors(torch.clone, self._leaves)

    def _loss(self, output: Any) -> torch.Tensor:
        return checked_loss(self._training.loss.of(output, {}, [], rows_of(self._leaves)))

    @contextmanager
    def _running(
        self, see: Callable[[Spot, torch.Tensor], None], mode: Deciding | None, with_gradients: bool = False
    ) -> Iterator[torch.nn.Module]:
        precision, template = self._precision, self._template

        def own(name: str, _: torch.Tensor) -> torch.Tensor:
            if name in template.parameters:
                return precision.nudge(precision.convert(self._state[name]))
            return precision.convert_buffer(self._state[name])

        model = template.copy(own)
        for name in self._state.keys() - template.distinct.keys():  # a buffer that was None at first
            owner, _, attribute = name.rpartition(".")
            model.get_submodule(owner).register_buffer(attribute, own(name, self._state[name]))
        self.watcher = Watcher(see, lambda _: self._alive(), with_gradients)
        with ExitStack() as stack:
            stack.enter_context(rewinding())
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(self.watcher.watching(members([model], template.modules)))
            if precision.autocast:
                stack.enter_context(reference_autocast(precision.autocast))
            if mode:
                stack.enter_context(mode)
            yield model
        self._log.clear()

    def _step_timed(self, model: torch.nn.Module, parameters: dict[str, Any]) -> torch.Tensor | None:
        """Run the step and fill in `times`. Returns the loss, unless it is made up or one of the outputs."""
        training, reached = self._training, dict[int, int]()

        def note(parameter: torch.Tensor) -> None:
            reached[id(parameter)] = next(self.watcher.clock)

        with ExitStack() as hooks:
            for each in parameters.values():
                hooks.enter_context(each.register_post_accumulate_grad_hook(note))
            if training.step:
                loss = returned_loss(training.step(model, self._batch()), "step")
            else:
                if (own := self._loss(call(model, self._batch()))).requires_grad:
                    own.backward()
                loss = own.reshape(()) if training.loss.function or training.parallel_step else None
        for name, parameter in parameters.items():
            # A layer's weight comes before its bias, whichever autograd finishes first.
            owner = model.get_submodule(name.rpartition(".")[0])
            mates = [parameter] if owner._modules else owner.parameters()
            self.times[name] = min(reached.get(id(each), float("inf")) for each in mates)
        return loss

    def _note_changes(self, model: torch.nn.Module) -> None:
        self.changed = {name: each.detach() for name, each in model.named_buffers()}
        for name, each in model.named_parameters():
            if each.grad is not None and name in self._template.trainable:
                self.has_gradient[name] = each.grad if each.grad.is_sparse else None
            if name in self._state and error_between(self._state[name], each.detach()).peak:
                self.changed[name] = each.detach()

    def _modules(self) -> list[str]:
        return [each.member.name for each in self.watcher.calls]

    def _note(self, decision: Decision) -> None:
        if in_backward():
            return
        self.decided.append((self._modules(), decision.label))
        for running in self.watcher.calls[-1:]:
            if isinstance(module := running.member.module, torch.nn.Dropout):
                self.dropouts[running.member.name] = 1 - module.p

    def _refuse(self, op: str) -> None:
        name = "".join(self._modules()[-1:])
        raise UsageError(unseen_text(self._template.model, name, f"it draws them with {op}"))

    def _follow(self, decision: Decision) -> None:
        assert self._follower is not None
        # In a recomputation a choice is known by its scores, and a draw by its numbers, which are the same.
        mark = decision.outcome if decision.dim is None or decision.guide is None else decision.guide
        if in_backward():
            earlier = [
                each for each in self._log if each[0] == decision.label and each[1].shape == mark.shape
            ]
            outcome = min(earlier, key=lambda each: error_between(each[1], mark).norm)[2] if earlier else None
        else:
            key = self._follower.key(self._modules(), decision.label)
            spot = Spot(*key, self._decisions[key])
            self._decisions[key] += 1
            self.order[spot] = len(self.order)
            followed = self._follower.follow(spot, decision)
            if followed.flips:
                self.order[scores_of(spot)] = len(self.order)
                self._take(OUTPUT, scores_of(spot), mark)
            outcome = decision.outcome if followed.outcome is None else followed.outcome
            self._log.append((decision.label, mark.detach().clone(), outcome))
        if (
            outcome is not None
            and outcome is not decision.outcome
            and outcome.shape == decision.outcome.shape
        ):
            decision.outcome.copy_(outcome)
            decision.settle()


def _take_gradients(parameters: Mapping[str, Any], take: Callable[[Spot, torch.Tensor], None]) -> None:
    for name, each in parameters.items():
        take(Spot(name), torch.zeros_like(each) if each.grad is None else each.grad.to_dense())
