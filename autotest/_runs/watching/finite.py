"""The first value that is not finite. A gradient scaler may skip its step, which leaves nothing here."""

import math
from collections.abc import Callable, Iterator

from autotest._recording.script.events import Held, Seen
from autotest._runs.sightings import Sighting, Stage, also, named, sighting
from autotest._runs.steps import Step, data_in


def _how(number: float) -> str:
    return "NaN" if math.isnan(number) else "infinite"


def _is_bad(seen: Seen | None) -> bool:
    return seen is not None and not math.isfinite(seen.norm or 0)


def _in_weights(
    step: Step, phase: str, stage: Stage, kind: str, what: str, part: Callable[[Held], Seen | None]
) -> Iterator[Sighting]:
    """A buffer may be a mask that is meant to be infinite."""
    bad: dict[str, dict[int, float]] = {}
    for rank, own in step.ranks.items():
        for key, held in getattr(own, phase).items():
            if (seen := part(held)) and _is_bad(seen) and not held.piece.is_buffer:
                bad.setdefault(key, {})[rank] = seen.norm or 0
    if keys := list(reversed(bad) if stage == Stage.GRADIENT else bad):
        head = (
            f"{what.format(named(keys[0]))} is the first value that is not finite: its norm is "
            f"{_how(min(bad[keys[0]].items())[1])}"
        )
        yield sighting(step.number, stage, kind, keys[0], bad[keys[0]], head, also(keys))


def _in_forward(step: Step) -> Iterator[Sighting]:
    """Masks are infinite on purpose, so an input or an output counts only if the loss is hit."""
    losses = {
        rank: loss for rank, own in step.ranks.items() for loss in own.losses if not math.isfinite(loss)
    }
    if not losses:
        return
    when = f"in step {step.number}"
    for is_output in (False, True):
        for rank, own in step.ranks.items():
            for call in own.fed_calls() if is_output else own.data_calls():
                layer = call.layers[-1]
                values = layer.outputs if is_output else [value for value, _ in data_in(call)]
                if path := next(
                    (
                        value.path or " "
                        for value in values
                        if value.seen and math.isnan(value.seen.norm or 0)
                    ),
                    None,
                ):
                    what = (
                        f"the {'output' if is_output else 'input'}{path.strip()} of "
                        f"{layer.name or layer.kind}"
                    )
                    head = f"{when}, {what} on rank {rank} is the first value that is not finite: it has NaN"
                    stage = Stage.OUTPUT if is_output else Stage.DATA
                    yield sighting(
                        step.number, stage, "value", layer.name, [rank], head, "the loss is not finite either"
                    )
                    return
    head = f"{when}, the loss is the first value that is not finite: it is {_how(min(losses.items())[1])}"
    yield sighting(step.number, Stage.OUTPUT, "value", None, losses, head)


def first_not_finite(step: Step) -> Sighting | None:
    def candidates() -> Iterator[Sighting]:
        number = step.number
        yield from _in_weights(
            step,
            "start",
            Stage.WEIGHTS,
            "value",
            f"at the start of step {number}, {{}}",
            lambda held: held.weight,
        )
        yield from _in_forward(step)
        yield from _in_weights(
            step,
            "before",
            Stage.GRADIENT,
            "gradient",
            f"in step {number}, the gradient of {{}}",
            lambda held: held.gradient,
        )
        what = f"after step {number}, the optimizer's state for {{}}"
        yield from _in_weights(
            step,
            "after",
            Stage.OPTIMIZER,
            "optimizer",
            what,
            lambda held: next(filter(_is_bad, held.state.values()), None),
        )
        yield from _in_weights(
            step, "after", Stage.UPDATE, "value", f"after step {number}, {{}}", lambda held: held.weight
        )

    return next(candidates(), None)
