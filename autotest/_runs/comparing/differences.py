"""The rows of two paired runs, by step and by what they are about.

Each is measured once, when it is asked for.
"""

import itertools
import math
from collections.abc import Iterable

from autotest._runs.comparing import activations, inference, samples, weights
from autotest._runs.comparing.measures import Measure, Row
from autotest._runs.comparing.pairing import Pairing
from autotest._runs.comparing.sides import Sides
from autotest._runs.steps import Step

WEIGHT, BUFFER = "weight", "buffer"
HELD_WEIGHT = "optimizer's weight at the step"
LATE_WEIGHT, LATE_BUFFER = "weight after the step", "buffer after the step"
OUTPUT, MODEL_OUTPUT, CALL_OUTPUT, LOSS = "output", "model's output", "output of the call", "loss"
OUTPUT_GRADIENT, FIRST_GRADIENT = "gradient of the output", "gradient from the loss"
GRADIENT, UNCLIPPED, AFTER_BACKWARD = "gradient", "gradient before clipping", "gradient after backward"
SCALE, UNCLIPPED_SCALE = "scale of the gradients", "scale before clipping"
STATE, EARLY, UPDATE = "optimizer's ", " before the step", "update"
UNCLIPPED_NORM, BACKWARD_NORM = "unclipped_norm", "backward_norm"


def loss_options(step: Step) -> list[float]:
    """What the ranks' losses may stand for: they are summed or averaged over ranks and over micro-batches."""
    losses = [own.losses for own in step.ranks.values() if own.losses]
    total, counts = sum(map(sum, losses)), {1, *map(len, losses)}
    divisors = [divisor for divisor in range(len(losses), 0, -1) if not len(losses) % divisor]
    return [total / divisor / count for divisor in divisors for count in sorted(counts)]


class Differences:
    def __init__(self, pairing: Pairing, test_leads: bool) -> None:
        self.pairing, self.test_leads = pairing, test_leads
        self.overlaps: dict[int, samples.Overlap] = {}
        self._rows: dict[tuple[int, str], list[Row]] = {}

    def sides(self, number: int) -> Sides:
        return Sides(self.pairing, number, self.test_leads)

    def rows(self, number: int, what: str) -> list[Row]:
        if number > min(len(self.pairing.leader.steps), len(self.pairing.follower.steps)):
            return []
        if (number, what) not in self._rows:
            self._rows[number, what] = list(self._measured(self.sides(number), what))
        return self._rows[number, what]

    def is_padded(self, number: int) -> bool:
        return number in self.overlaps and not self.overlaps[number].is_exact

    def _measured(self, sides: Sides, what: str) -> Iterable[Row]:
        number = sides.number
        if what == HELD_WEIGHT:
            return weights.model_rows(sides, what, "before", of_buffers=False)
        if what.startswith(STATE):
            name = what.removeprefix(STATE).removesuffix(EARLY)
            return weights.state_rows(sides, what, "before" if what.endswith(EARLY) else "after", name)
        return {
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
            SCALE: lambda: weights.pooled_row(sides, what, self.rows(number, GRADIENT)),
            UNCLIPPED_SCALE: lambda: weights.pooled_row(sides, what, self.rows(number, UNCLIPPED)),
            UPDATE: lambda: weights.update_rows(sides, what),
        }[what]()


def _loss_rows(sides: Sides) -> list[Row]:
    """A loss near zero may be the difference of large terms."""
    pairs = list(itertools.product(loss_options(sides.test), loss_options(sides.reference)))
    if not pairs or not all(map(math.isfinite, pairs[0])):
        return []
    actual, expected = min(pairs, key=lambda pair: abs(pair[0] - pair[1]) / (abs(pair[1]) or 1))
    measure = Measure(1, expected**2, (actual - expected) * expected, (actual - expected) ** 2)
    ranks = [rank for rank, own in sides.test.ranks.items() if own.losses]
    row = Row(sides.number, LOSS, "loss", measure, ranks, 2 * sides.floor * abs(expected))
    row.extra["values"] = pairs[0]
    return [row]
