"""How far one tensor is from another, and how far rounding may put it."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

_CHUNK = 1 << 18
_MARGIN = 4  # times what moving each weight by one rounding does
_SURE = 8  # an error of so many thresholds needs no second look at the noise
EPSILON = {
    name: torch.finfo(getattr(torch, name)).eps for name in ("float64", "float32", "float16", "bfloat16")
}


def is_half(dtype: str) -> bool:
    return EPSILON.get(dtype, 1) > EPSILON["float32"]


def floor_of(precision: str) -> float:
    """The relative error that is rounding without any look at the noise: that of a sum in another order."""
    return EPSILON[precision] / 2 if is_half(precision) else 32 * EPSILON[precision]


@dataclass(frozen=True)
class Measure:
    """Sums over the elements, of which `d` is the actual tensor less the expected one, `e`."""

    count: int = 0
    ee: float = 0.0
    de: float = 0.0
    dd: float = 0.0

    @classmethod
    def between(cls, actual: torch.Tensor, expected: torch.Tensor) -> "Measure":
        """Elements that are infinite or NaN on both sides are equal."""
        if actual.numel() != expected.numel():
            return cls(expected.numel(), 1.0, 0.0, math.inf)
        total = cls()
        sides = (torch.view_as_real(side) if side.is_complex() else side for side in (actual, expected))
        for one, two in zip(*(side.reshape(-1).split(_CHUNK) for side in sides), strict=True):
            one, two = one.double(), two.double()
            gaps = one - two
            if not math.isfinite(dd := float(gaps @ gaps)):
                is_same = (one == two) | (one.isnan() & two.isnan())
                gaps, two = gaps.masked_fill(is_same, 0), two.nan_to_num(0, 0, 0)
                dd = float(gaps @ gaps) if gaps.isfinite().all() else math.inf
            total += cls(len(two), float(two @ two), float(gaps @ two) if math.isfinite(dd) else 0.0, dd)
        return total

    def __add__(self, other: "Measure") -> "Measure":
        return Measure(self.count + other.count, self.ee + other.ee, self.de + other.de, self.dd + other.dd)

    @property
    def error(self) -> float:
        return math.sqrt(self.dd)

    @property
    def size(self) -> float:
        return math.sqrt(self.ee)

    @property
    def relative(self) -> float:
        return self.error / self.size if self.ee else math.inf if self.dd else 0.0

    @property
    def factor(self) -> float:
        """The multiple of the expected tensor that is nearest to the actual one."""
        return 1 + self.de / self.ee if self.ee else 1.0

    def times(self, factor: float) -> "Measure":
        """Were the actual tensor that many times as large."""
        more = factor - 1
        dd = more * more * self.ee + 2 * more * factor * self.de + factor * factor * self.dd
        return Measure(self.count, self.ee, more * self.ee + factor * self.de, max(dd, 0.0))

    def swapped(self) -> "Measure":
        return Measure(
            self.count,
            max(self.ee + 2 * self.de + self.dd, 0.0) if math.isfinite(self.dd) else self.ee,
            -self.de - self.dd if math.isfinite(self.dd) else 0.0,
            self.dd,
        )


@dataclass(eq=False)
class Row:
    """One tensor of one step."""

    step: int
    what: str
    name: str
    measure: Measure
    ranks: list[int]  # of the run under test
    floor: float  # the error that is allowed in any case
    allowed: float | None = None  # once it has been judged
    note: str = ""
    extra: dict[str, Any] = field(default_factory=dict)

    @property
    def excess(self) -> float:
        allowed, error = self.floor if self.allowed is None else self.allowed, self.measure.error
        return error / allowed if allowed else math.inf if error else 0.0

    @property
    def figures(self) -> str:
        size = self.measure.size or 1.0
        return f"error {self.measure.error / size:.2g}, allowed {(self.allowed or 0) / size:.2g}"

    def in_report(self) -> dict[str, Any]:
        def number(value: float) -> float | str:
            relative = value / (self.measure.size or 1.0)
            return float(f"{relative:.3g}") if math.isfinite(relative) else "inf"

        status = "right" if self.excess <= 1 else "not compared" if self.note else "wrong"
        entry = {"name": self.name, "what": self.what, "step": self.step, "status": status}
        allowed = number(self.floor if self.allowed is None else self.allowed)
        return entry | {"error": number(self.measure.error), "allowed": allowed, "note": self.note}


Noise = Callable[[int, str], Iterable[Row]]  # one perturbed run's rows, by step and `what`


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
        self._rows: dict[tuple[int, str], dict[str, list[Row]]] = {}

    def _noise(self, what: str, steps: list[int]) -> dict[str, list[Row]]:
        found: dict[str, list[Row]] = defaultdict(list)
        for number, (noise, _) in enumerate(self._runs):
            for step in steps:
                if (key := (number, f"{step} {what}")) not in self._rows:
                    self._rows[key] = defaultdict(list)
                    for row in noise(step, what):
                        self._rows[key][row.name].append(
                            replace(row, measure=row.extra.get("noise", row.measure))
                        )
                for name, rows in self._rows[key].items():
                    found[name] += [row for row in rows if math.isfinite(row.measure.dd)]
        return found

    def widen(self) -> None:
        if not self._runs:
            self._runs.append((self._perturbed(0, False), False))

    def judge(self, rows: list[Row], is_update: bool = False) -> list[Row]:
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

    def _wrong(self, rows: list[Row]) -> list[Row]:
        """This step's noise comes first. The other steps' can only add to it, and cost more reading."""
        for steps in ([rows[0].step], self._steps) if rows and self._runs else ():
            if any(row.excess > 1 for row in rows):
                self._allow(rows, self._noise(rows[0].what, steps))
        return [row for row in rows if row.excess > 1]

    def _allow(self, rows: list[Row], noise: dict[str, list[Row]]) -> None:
        now = [
            other.measure.relative
            for others in noise.values()
            for other in others
            if other.step == rows[0].step and other.measure.ee
        ]
        usual = statistics.median_low(now) if now else 0.0
        for row in rows:
            others, size = (
                noise.get(row.extra.get("leader_name", row.name) if self._by_leader_names else row.name, []),
                row.measure.size,
            )
            share = [math.sqrt(row.measure.count / (other.measure.count or 1)) for other in others]
            errors = [
                other.measure.error * scale
                if other.step == row.step
                else min(
                    other.measure.error * scale,
                    max(other.measure.relative, 0) * size if other.measure.ee else math.inf,
                )
                for other, scale in zip(others, share, strict=True)
            ]
            # A tensor of few elements, or a few runs, tell less about how far it scatters.
            scatter = 1 + 2 / math.sqrt(row.measure.count or 1)
            allowed = _MARGIN * max([usual * size, *errors]) * (1 if row.extra.get("is_pooled") else scatter)
            row.allowed = max(row.floor, min(allowed, self._cap * row.floor))
