"""The rows of two paired runs, by step and by what they are about.

Each is measured once, when it is asked for.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from autotest._runs.comparing import activations, inference, weights
from autotest._runs.comparing.activations import OutputGradientRow, OutputRow
from autotest._runs.comparing.inference import CallRow
from autotest._runs.comparing.measures import Measure
from autotest._runs.comparing.overlaps import Overlap
from autotest._runs.comparing.pairing import Pairing
from autotest._runs.comparing.rows import R, Row, What
from autotest._runs.comparing.sides import Sides
from autotest._runs.comparing.weights import ScaleRow, WeightRow
from autotest._runs.steps import Step


@dataclass(eq=False)
class LossRow(Row):
    means: tuple[float, float]  # over the ranks, of the run and of the reference


WEIGHT = What[WeightRow]("weight")
BUFFER = What[WeightRow]("buffer")
OUTPUT = What[OutputRow]("output")
MODEL_OUTPUT = What[OutputRow]("model's output")
CALL_OUTPUT = What[CallRow]("output of the call")
LOSS = What[LossRow]("loss")
FIRST_GRADIENT = What[OutputGradientRow]("gradient from the loss")
OUTPUT_GRADIENT = What[OutputGradientRow]("gradient of the output")
AFTER_BACKWARD = What[WeightRow]("gradient after backward")
UNCLIPPED = What[WeightRow]("gradient before clipping")
UNCLIPPED_SCALE = What[ScaleRow]("scale before clipping")
GRADIENT = What[WeightRow]("gradient")
SCALE = What[ScaleRow]("scale of the gradients")
HELD_WEIGHT = What[WeightRow]("optimizer's weight at the step")
UPDATE = What[WeightRow]("update")
LATE_WEIGHT = What[WeightRow]("weight after the step")
LATE_BUFFER = What[WeightRow]("buffer after the step")
STATE, EARLY = "optimizer's ", " before the step"
UNCLIPPED_NORM, BACKWARD_NORM = "unclipped_norm", "backward_norm"


def state(name: str, is_early: bool = False) -> What[WeightRow]:
    """One tensor of the optimizer's state, such as `exp_avg`, after its step or ahead of it."""
    return What(f"{STATE}{name}{EARLY if is_early else ''}")


def loss_options(step: Step) -> list[float]:
    """What the ranks' losses may stand for: they are summed or averaged over ranks and over micro-batches."""
    losses = [own.losses for own in step.ranks.values() if own.losses]
    total, counts = sum(map(sum, losses)), {1, *map(len, losses)}
    divisors = [divisor for divisor in range(len(losses), 0, -1) if not len(losses) % divisor]
    return [total / divisor / count for divisor in divisors for count in sorted(counts)]


class Differences:
    def __init__(self, pairing: Pairing, test_leads: bool) -> None:
        self.pairing, self.test_leads = pairing, test_leads
        self.overlaps: dict[int, Overlap] = {}
        self._rows: dict[tuple[int, str], list[Any]] = {}

    def sides(self, number: int) -> Sides:
        return Sides(self.pairing, number, self.test_leads)

    def rows(self, number: int, what: What[R]) -> list[R]:
        if number > min(len(self.pairing.leader.steps), len(self.pairing.follower.steps)):
            return []
        if (number, what) not in self._rows:
            self._rows[number, what] = list(self._measured(self.sides(number), what))
        return self._rows[number, what]

    def is_padded(self, number: int) -> bool:
        return number in self.overlaps and not self.overlaps[number].is_exact

    def _measured(self, sides: Sides, what: What[Any]) -> Iterable[Row]:
        number = sides.number
        if what == HELD_WEIGHT:
            return weights.model_rows(sides, what, "before", of_buffers=False)
        if what.startswith(STATE):
            name = what.removeprefix(STATE).removesuffix(EARLY)
            return weights.state_rows(sides, what, "before" if what.endswith(EARLY) else "after", name)
        measuring: dict[str, Callable[[], Iterable[Row]]] = {
            WEIGHT: lambda: weights.model_rows(sides, what, "start", of_buffers=False),
            BUFFER: lambda: weights.model_rows(sides, what, "start", of_buffers=True),
            LATE_WEIGHT: lambda: weights.model_rows(sides, what, "end", of_buffers=False),
            LATE_BUFFER: lambda: weights.model_rows(sides, what, "end", of_buffers=True),
            OUTPUT: lambda: activations.output_rows(sides, what, False, self.is_padded(number)),
            MODEL_OUTPUT: lambda: activations.output_rows(sides, what, True, self.is_padded(number)),
            CALL_OUTPUT: lambda: inference.call_rows(sides, what),
            LOSS: lambda: _loss_rows(sides),
            OUTPUT_GRADIENT: lambda: activations.gradient_rows(sides, what, only_first=False),
            FIRST_GRADIENT: lambda: activations.gradient_rows(sides, what, only_first=True),
            GRADIENT: lambda: weights.gradient_rows(sides, what),
            UNCLIPPED: lambda: weights.earlier_gradient_rows(
                sides, what, self.rows(number, GRADIENT), UNCLIPPED_NORM
            ),
            AFTER_BACKWARD: lambda: weights.earlier_gradient_rows(
                sides, what, self.rows(number, GRADIENT), BACKWARD_NORM
            ),
            SCALE: lambda: weights.scale_rows(sides, what, self.rows(number, GRADIENT)),
            UNCLIPPED_SCALE: lambda: weights.scale_rows(sides, what, self.rows(number, UNCLIPPED)),
            UPDATE: lambda: weights.update_rows(sides, what),
        }
        return measuring[what]()


def _loss_rows(sides: Sides) -> list[LossRow]:
    """A loss near zero may be the difference of large terms."""
    pairs = list(itertools.product(loss_options(sides.test), loss_options(sides.reference)))
    owns = [*sides.test.ranks.values(), *sides.reference.ranks.values()]
    is_in_parts = any(backward.has_more_loss for own in owns for backward in own.backwards)
    if is_in_parts or not pairs or not all(map(math.isfinite, pairs[0])):
        return []
    actual, expected = min(pairs, key=lambda pair: abs(pair[0] - pair[1]) / (abs(pair[1]) or 1))
    measure = Measure(1, expected**2, (actual - expected) * expected, (actual - expected) ** 2)
    ranks = [rank for rank, own in sides.test.ranks.items() if own.losses]
    return [LossRow(sides.number, LOSS, "loss", measure, ranks, 2 * sides.floor * abs(expected), pairs[0])]
