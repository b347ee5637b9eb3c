"""Each weight that gets a gradient must be in an optimizer, and must change."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from autotest._recording.script.events import Held, Seen
from autotest._runs.sightings import Sighting, Stage, also, named, sighting, some
from autotest._runs.steps import RankStep, Step
from autotest._runs.watching.layout import Layout

_PATIENCE = 2  # steps; a warm-up may begin at a learning rate of 0
_FOR_ALTERNATION = 50  # steps that an optimizer may wait for its turn
_FEWEST_TO_TELL = 10  # for that, in a run that was cut short
# The share of a weight's size above which an update cannot be lost to rounding.
_VISIBLE = {"float64": 2.0**-48, "float32": 2.0**-19, "float16": 2.0**-6, "bfloat16": 2.0**-3}

_REASONS = {
    "unheld": "gets a gradient, but is in no optimizer, and does not change",
    "stale": (
        "gets a gradient, but the optimizer holds a copy of it that gets none, and not the model's own tensor"
    ),
    "unwritten": "does not change, although the optimizer updates a copy of it. The copy is not written back",
    "dropped": "has a gradient after backward, but none at the optimizer's step, as after an early zero_grad",
    "cancelled": "has a gradient after backward, but never one at the optimizer's step",
    "stuck": "has a gradient and a learning rate, but the optimizer's step leaves it as it was",
    "idle": "gets a gradient, but its optimizer is never called",
    "still": "never changes, and nor does any other weight",
}
_UNREGISTERED = (
    "no module has registered it, so parameters() leaves it out, as it does layers in a plain list"
)


@dataclass
class _History:
    """Of one weight on one rank."""

    model: str = ""  # the digest of the model's tensor
    held: str = ""  # and of the optimizer's
    reached: int | None = None  # the first step in which backward gave it a gradient
    has_changed: bool = False
    has_had_gradient: bool = False  # at a step, and not zero
    was_stepped: bool = False
    is_trainable: bool = False
    has_optimizer: bool = False
    has_rate: bool = False
    reason: str = ""  # the key of `_REASONS` that has held since step `since`, for `count` steps
    since: int = 0
    count: int = 0


def _rms(seen: Seen) -> float:
    return (seen.norm or 0) / math.sqrt(math.prod(seen.shape) or 1)


class Updates:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._steps, self._foreign = layout, 0, 0
        self._histories: dict[tuple[str, int], _History] = defaultdict(_History)
        self._told: set[str] = set()
        self._unregistered: set[str] = set()

    def check(self, step: Step) -> Iterator[Sighting]:
        self._steps += 1
        self._foreign = max(own.foreign for own in step.ranks.values())
        stepped = {self._layout.whole((key, rank)) for rank, own in step.ranks.items() for key in own.after}
        for rank, own in step.ranks.items():
            self._note_start(step.number, rank, own)
            for key, held in own.before.items():
                history = self._histories[key, rank]
                if not held.piece.owner:
                    self._unregistered.add(key)
                if held.has_optimizer or self._layout.whole((key, rank)) not in stepped:
                    self._note(history, step.number, self._reason(history, held, own))
            for key, held in own.end.items():
                self._note_model(self._histories[key, rank], held)
        if self._steps == _FOR_ALTERNATION:
            self._note_idle()
        yield from self._sightings(_PATIENCE)

    def _note_start(self, number: int, rank: int, own: RankStep) -> None:
        for key, held in own.start.items():
            self._note_model(self._histories[key, rank], held)
        for backward in own.backwards:
            for key in backward.reached:
                self._histories[key, rank].reached = number

    def _note_model(self, history: _History, held: Held) -> None:
        digest = held.weight.digest if held.weight else ""
        history.has_changed |= history.model not in ("", digest)
        history.model = digest
        history.is_trainable = held.piece.is_trainable
        history.has_optimizer = held.has_optimizer

    def _reason(self, history: _History, held: Held, own: RankStep) -> str | None:
        """What is wrong with this step's update; None if it says nothing either way."""
        key, gradient = held.piece.key, held.gradient
        has_gradient, end, after = bool(gradient and gradient.norm), own.end.get(key), own.after.get(key)
        is_unchanged = end is not None and end.weight is not None and end.weight.digest == history.model
        history.has_had_gradient |= has_gradient
        if after is None or after.weight is None:
            is_left_alone = is_unchanged or (end is None and not history.has_changed)
            return ("unheld" if is_left_alone else "") if has_gradient else None
        previous, history.held, history.was_stepped = history.held or history.model, after.weight.digest, True
        rate = own.settings.get(key, {}).get("lr") or 0.0
        history.has_rate |= bool(rate)
        if not held.is_copy:
            history.has_changed |= previous != history.held
        if not math.prod(after.weight.shape) or not held.piece.is_trainable:
            return ""
        if gradient is None and history.reached and not history.has_had_gradient:
            is_chosen = any(other.gradient for other in own.before.values() if other.settings is not None)
            return "stale" if held.is_copy else "cancelled" if is_chosen else "dropped"
        if after.rounded and is_unchanged and after.rounded.digest != history.model:
            return "unwritten"
        is_visible = gradient and rate * min(_rms(gradient), 1) > _VISIBLE.get(after.weight.dtype, 1) * _rms(
            after.weight
        )
        if previous == history.held:
            return "stuck" if has_gradient and is_visible and not history.has_changed else None
        return ""

    def _note(self, history: _History, number: int, reason: str | None) -> None:
        if reason is not None:
            if reason != history.reason:
                history.reason, history.since, history.count = reason, number, 0
            history.count += 1

    def _note_idle(self) -> None:
        stepped = {
            self._layout.whole(place) for place, history in self._histories.items() if history.was_stepped
        }
        for place, history in self._histories.items():
            if (
                history.reached
                and not history.has_changed
                and not history.reason
                and self._layout.whole(place) not in stepped
            ):
                history.reason = "idle" if history.has_optimizer else ""
                history.since = history.reached
                history.count = _PATIENCE

    def _sightings(self, patience: int, is_whole_run: bool = False) -> Iterator[Sighting]:
        """A script may freeze some weights for a while by cancelling their gradients."""
        found: dict[tuple[int, str], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for (key, rank), history in self._histories.items():
            is_due = history.count >= patience and (is_whole_run or history.reason != "cancelled")
            if history.reason and is_due and key not in self._told:
                found[history.since, history.reason][key].append(rank)
        for (since, reason), ranks in sorted(found.items()):
            self._told.update(keys := list(ranks))
            foreign = (
                f"an optimizer holds {self._foreign} tensor(s) that belong to no model. Make it after the "
                "model has been wrapped, sharded or converted, and before the first forward pass"
            )
            head = f"from step {since} on, {named(keys[0])} {_REASONS[reason]}"
            advice = foreign if self._foreign else _UNREGISTERED if keys[0] in self._unregistered else ""
            lines = (head, also(keys), advice if reason == "unheld" else "")
            # It holds from the step's start on, and spoils what a comparison would see of its gradients.
            yield sighting(since, Stage.WEIGHTS, "optimizer", keys[0], ranks[keys[0]], *lines)

    def finish(self, is_whole_run: bool) -> Iterator[Sighting]:
        """Not for a run that failed, which may have done so in the middle of an update."""
        if self._steps >= (_PATIENCE if is_whole_run else _FEWEST_TO_TELL):
            self._note_idle()
        trained = [history for history in self._histories.values() if history.was_stepped]
        is_still = not any(history.has_changed for history in trained) or not any(
            h.has_had_gradient for h in trained
        )
        if self._steps > _PATIENCE and is_still and not self._told:
            for history in trained:
                if not history.reason:
                    is_zero = not history.has_had_gradient
                    history.reason = "dropped" if is_zero else "still"
                    history.since = history.reached or 1
                    history.count = 1
        yield from self._sightings(1 if self._steps == 1 or is_still else _PATIENCE, is_whole_run)

    def doubts(self) -> list[str]:
        by_key: dict[str, list[_History]] = defaultdict(list)
        for (key, _), history in self._histories.items():
            if history.is_trainable and key not in self._told:
                by_key[key].append(history)
        reasons = defaultdict(list)
        for key, histories in by_key.items():
            if not any(history.has_had_gradient or history.reached for history in histories):
                if any(history.has_optimizer for history in histories):
                    reasons["never got a gradient, so they are unused or cut off from the loss"].append(key)
            elif all(history.reason == "cancelled" for history in histories):
                reasons["lost their gradients before each step so far"].append(key)
            elif not any(history.has_changed for history in histories):
                has_rate = any(history.has_rate for history in histories)
                why = (
                    "the updates may be too small for the dtype"
                    if has_rate
                    else "no step had a learning rate for them"
                )
                reasons[f"never changed; {why}"].append(key)
        return [f"{some(keys)} {why}" for why, keys in reasons.items()]
