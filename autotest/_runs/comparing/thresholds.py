"""How far rounding may put a tensor from the reference's."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from autotest._runs.comparing.rows import R, Row, What

_MARGIN = 4  # times what moving each weight by one rounding does
_SURE = 8  # an error of so many thresholds needs no second look at the noise
Noise = Callable[[int, What[Any]], Iterable[Row]]  # one perturbed run's rows, by step and `what`


class Thresholds:
    """The reference runs again with perturbed weights, but only if some error is above its floor.

    `perturbed(n, with_updates)` makes the n-th such run. `cap` is the most that it may excuse, as a share of
    the floor.
    """

    def __init__(
        self, perturbed: Callable[[int, bool], Noise], steps: Iterable[int], cap: float, by_leader_names: bool
    ) -> None:
        self._by_leader_names = by_leader_names
        self._perturbed, self._steps, self._cap = perturbed, list(steps), cap
        self._runs: list[tuple[Noise, bool]] = []
        self._rows: dict[tuple[int, int, str], dict[str, list[Row]]] = {}

    def _noise(self, what: What[Any], steps: list[int]) -> dict[str, list[Row]]:
        found: dict[str, list[Row]] = defaultdict(list)
        for number, (noise, _) in enumerate(self._runs):
            for step in steps:
                if (key := (number, step, what)) not in self._rows:
                    self._rows[key] = defaultdict(list)
                    for row in noise(step, what):
                        self._rows[key][row.name].append(replace(row, measure=row.as_noise))
                for name, rows in self._rows[key].items():
                    found[name] += [row for row in rows if math.isfinite(row.measure.dd)]
        return found

    def widen(self) -> None:
        if not self._runs:
            self._runs.append((self._perturbed(0, False), False))

    def judge(self, rows: list[R], is_update: bool = False) -> list[R]:
        """The wrong ones among rows of one step and one `what`."""
        for row in rows:
            row.allowed = row.floor
        while wrong := self._wrong(rows):
            is_sure = max(row.excess for row in wrong) > _SURE
            runs = sum(has_updates or not is_update for _, has_updates in self._runs)
            if runs >= (1 if is_sure else 2):
                return wrong
            self._runs.append((self._perturbed(len(self._runs), is_update), is_update))
        return []

    def _wrong(self, rows: list[R]) -> list[R]:
        """This step's noise comes first. The other steps' can only add to it, and cost more reading."""
        for steps in ([rows[0].step], self._steps) if rows and self._runs else ():
            if any(row.excess > 1 for row in rows):
                self._allow(rows, self._noise(rows[0].what, steps))
        return [row for row in rows if row.excess > 1]

    def _allow(self, rows: Sequence[Row], noise: dict[str, list[Row]]) -> None:
        now = [
            other.measure.relative
            for others in noise.values()
            for other in others
            if other.step == rows[0].step and other.measure.ee
        ]
        usual = statistics.median_low(now) if now else 0.0
        for row in rows:
            others = noise.get(row.leader_name if self._by_leader_names else row.name, [])
            errors = [_error_for(row, other) for other in others]
            allowed = _MARGIN * row.scatter * max([usual * row.measure.size, *errors])
            row.allowed = max(row.floor, min(allowed, self._cap * row.floor))


def _error_for(row: Row, noise: Row) -> float:
    """Another step's tensor may be larger or smaller, so its error counts both as it is and as a share."""
    error = noise.measure.error * math.sqrt(row.measure.count / (noise.measure.count or 1))
    if noise.step == row.step or not noise.measure.ee:
        return error
    return min(error, noise.measure.relative * row.measure.size)
