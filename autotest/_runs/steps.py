"""One step of a script, put together from the events of its ranks."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from autotest._recording.script.events import (
    Backward,
    Batch,
    Call,
    Draw,
    Epoch,
    Event,
    Held,
    Labels,
    Length,
    Seen,
    Shuffle,
    Skipped,
    Update,
    Value,
    Weights,
)

_MOST_KEPT = 4096  # calls and batches of one step, beyond which those of an evaluation are let go


@dataclass
class RankStep:
    """What one rank did in one step. The dicts go by the keys of pieces, in the model's order."""

    start: dict[str, Held] = field(default_factory=dict)  # the model's weights and buffers
    early: dict[str, Held] = field(default_factory=dict)  # buffers that calls changed before that
    stages: list[int] = field(default_factory=list)
    loading: list[Epoch | Shuffle | Batch | Length | Call] = field(
        default_factory=list
    )  # in the order of time
    calls: list[Call] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    labels: list[Labels] = field(default_factory=list)
    backwards: list[Backward] = field(default_factory=list)
    skipped: list[Backward] = field(default_factory=list)  # by a gradient scaler
    trials: int = 0  # how many of the first `backwards` the script has thrown away
    before_trials: dict[str, Held] = field(default_factory=dict)  # `start`, as it was then
    before: dict[str, Held] = field(default_factory=dict)  # what the optimizers had
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    optimizers: dict[str, str] = field(default_factory=dict)  # their classes
    buffers: dict[str, Seen] = field(default_factory=dict)  # at the first call of an optimizer
    foreign: int = 0
    stepped_together: set[str] = field(default_factory=set)  # by an optimizer that talks with other ranks
    clip_factor: float | None = None
    autocast: str | None = None
    after: dict[str, Held] = field(default_factory=dict)
    has_stepped: bool = False
    end: dict[str, Held] = field(default_factory=dict)  # the next step's `start`

    def take(self, event: Event) -> None:
        if isinstance(event, Weights):
            self._take_weights(event)
            self.stages = event.stages
        elif isinstance(event, Call):
            self.calls.append(event)
        elif isinstance(event, Draw):
            self.draws.append(event)
        elif isinstance(event, Labels):
            self.labels.append(event)
        elif isinstance(event, Backward):
            self.backwards.append(event)
        elif isinstance(event, Skipped) and not event.is_by_scaler:
            self.trials, self.before_trials = len(self.backwards), self.before_trials or dict(self.start)
        elif isinstance(event, Skipped):
            self.skipped, self.backwards = [*self.skipped, *self.backwards], []
        elif isinstance(event, Update):
            self._take_update(event)
        if isinstance(event, Epoch | Shuffle | Batch | Length | Call):
            self.loading.append(event)
            if len(self.loading) > 2 * _MOST_KEPT:
                self._forget_evaluation()

    def _take_weights(self, weights: Weights) -> None:
        """The last look counts. A frozen model or a trial call may have run since the first."""
        for held in weights.held:
            old = self.start.get(key := held.piece.key)
            before, now = (own.weight.digest if own and own.weight else None for own in (old, held))
            if old and held.piece.is_buffer and before != now:
                self.early.setdefault(key, old)
            self.start[key] = held

    def settle_trials(self, is_habit: bool) -> None:
        """A script that drops gradients in every step has them in its method, as for a look ahead."""
        if is_habit:
            self.start |= self.before_trials
        else:
            self.skipped += self.backwards[: self.trials]
            self.backwards, self.trials = self.backwards[self.trials :], 0

    def _take_update(self, update: Update) -> None:
        """Of nested calls, the outermost has the gradient, and the innermost the settings and the state."""
        self.has_stepped = True
        self.buffers |= update.buffers
        self.foreign = max(self.foreign, update.foreign)
        self.autocast = update.autocast or self.autocast
        self.clip_factor = update.clip_factor or self.clip_factor
        for held in update.held:
            key = held.piece.key
            if update.has_talked:
                self.stepped_together.add(key)
            if update.is_done:
                old = self.after.get(key)
                self.after[key] = replace(old, weight=held.weight, rounded=held.rounded) if old else held
                continue
            old = self.before.setdefault(key, held)
            if not old.state and old.counter is None:
                old.state, old.counter = held.state, held.counter
            if held.settings is not None:
                self.settings[key], self.optimizers[key] = update.settings[held.settings], update.optimizer

    def may_reduce_later(self, key: str) -> bool:
        """Whether a gradient may be this rank's own term at the step, and rightly so.

        An optimizer may reduce it in its step, or step a flat tensor into which the script has reduced it.
        """
        held = self.before.get(key)
        return key in self.stepped_together or bool(self.foreign and held and not held.has_optimizer)

    def _forget_evaluation(self) -> None:
        fed = {call.number for call in self.fed_calls()} if self.backwards else set()
        old, recent = self.loading[:-_MOST_KEPT], self.loading[-_MOST_KEPT:]
        kept = [e for e in old if isinstance(e, Epoch) or (isinstance(e, Call) and e.number in fed)]
        self.loading = [*kept[-_MOST_KEPT // 2 :], *recent]
        self.calls = [event for event in self.loading if isinstance(event, Call)]

    def fed_calls(self, with_skipped: bool = False) -> list[Call]:
        """Those that a backward pass went through. If it is not known which, all that could."""
        backwards = [*self.skipped, *self.backwards] if with_skipped else self.backwards
        numbers = {number for backward in backwards for number in backward.calls}
        if numbers or not backwards:
            return [call for call in self.calls if call.number in numbers]
        return [call for call in self.calls if call.has_grad]

    def data_calls(self, with_skipped: bool = False) -> list[Call]:
        """Those whose arguments are the step's data.

        A frozen model counts where a trained one goes on from it.
        """
        fed = {call.number for call in self.fed_calls(with_skipped)}
        produced = {
            value.number for call in self.calls if call.number in fed for value in call.layers[-1].outputs
        }
        taken = {
            value.number for call in self.calls if call.number in fed for value in call.layers[-1].inputs
        }
        found, last_with_data = [], None
        for call in self.calls:
            inputs = call.layers[-1].inputs
            if call.number not in fed and taken.isdisjoint(value.number for value in call.layers[-1].outputs):
                last_with_data = call if any(data_in(call)) else last_with_data
                continue
            if (
                call.number in fed
                and last_with_data
                and any(value.seen is None and value.number not in produced for value in inputs)
            ):
                found.append(last_with_data)
            found, last_with_data = [*found, call] if any(data_in(call)) else found, None
        # After real data, a leaf that needs a gradient is a result that was cut off, as for a chunked loss.
        if not found or _has_only_leaves(found[0]):
            return found
        return [call for call in found if not _has_only_leaves(call)]

    @property
    def losses(self) -> list[float]:
        """`torch.autograd.grad` counts only where nothing else makes the gradients."""
        own = [backward for backward in self.backwards if backward.accumulates] or self.backwards
        return [backward.value for backward in own if backward.value is not None]

    @property
    def has_drawn(self) -> bool:
        """Whether a model has used random numbers."""
        return any(draw.call is not None for draw in self.draws) or any(
            call.random_state for call in self.calls
        )

    @property
    def is_early_stage(self) -> bool:
        return bool(self.backwards) and not self.losses


def data_in(call: Call, layer: int = -1) -> Iterator[tuple[Value, Seen]]:
    for value in call.layers[layer].inputs:
        if value.seen is not None:
            yield value, value.seen


def digests_in(call: Call) -> tuple[str, ...]:
    return tuple(seen.digest for _, seen in data_in(call))


def _has_only_leaves(call: Call) -> bool:
    return all(value.needs_gradient for value, _ in data_in(call))


@dataclass
class Step:
    number: int  # counted from 1 over the whole run
    ranks: dict[int, RankStep]

    @property
    def has_drawn(self) -> bool:
        return any(own.has_drawn for own in self.ranks.values())

    def keep_calls(self, count: int | None) -> None:
        for own in self.ranks.values():
            own.calls = own.calls[:count]

    @property
    def has_stepped(self) -> bool:
        """False for what comes after the last step."""
        return any(own.has_stepped for own in self.ranks.values())
