"""Tell the rows that are wrong from those that rounding explains."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from autotest._runs.comparing import differences as kinds
from autotest._runs.comparing.differences import Differences
from autotest._runs.comparing.rows import R, Row, What
from autotest._runs.comparing.sides import Sides
from autotest._runs.comparing.thresholds import Thresholds

_UPDATES = (kinds.STATE, kinds.UPDATE)
# Nothing has been computed for these that could round in another way.
_TAKEN_OVER = (kinds.WEIGHT, kinds.BUFFER, kinds.HELD_WEIGHT, kinds.LATE_WEIGHT)
_FIRST_IN_THE_TABLE: tuple[str, ...] = (
    kinds.WEIGHT,
    kinds.BUFFER,
    kinds.OUTPUT,
    kinds.MODEL_OUTPUT,
    kinds.CALL_OUTPUT,
    kinds.LOSS,
    kinds.FIRST_GRADIENT,
    kinds.OUTPUT_GRADIENT,
    kinds.UNCLIPPED,
    kinds.UNCLIPPED_SCALE,
)


class CannotLineUp(Exception):
    """The runs differ, but for a reason that need be no fault. The message says which."""


class DrawsDiffer(CannotLineUp):
    """It may help to switch dropout off."""


@dataclass
class Circumstances:
    """What the lining up has left open, by step."""

    unmatched_draws: dict[int, str] = field(default_factory=dict)
    must_draw_alike: bool = False
    forces_arguments: bool = False
    has_own_divisor: bool = False  # which it may have made from labels that were then replaced
    has_unseen_data: bool = False
    growth: float = 1.0  # of the follower's batch
    has_fixed_divisor: Callable[[], bool] = lambda: False  # its loss, which then grows with the batch


class Scales:
    """Weighs the rows of one comparison, and keeps those that the report shows."""

    def __init__(
        self, differences: Differences, thresholds: Thresholds, circumstances: Circumstances
    ) -> None:
        self.differences, self._thresholds, self.circumstances = differences, thresholds, circumstances
        self.shown: dict[tuple[int, str], Sequence[Row]] = {}
        self.notes: list[str] = []
        self.blank_steps: list[int] = []  # in which all gradients are zero

    def sides(self, number: int) -> Sides:
        return self.differences.sides(number)

    def rows(self, number: int, what: What[R]) -> list[R]:
        return self.differences.rows(number, what)

    def wrong(
        self, number: int, what: What[R], is_shown: bool = True, keeps: Callable[[Row], bool] = lambda _: True
    ) -> list[R]:
        rows = [row for row in self.rows(number, what) if keeps(row)]
        if is_shown:
            self.shown[number, what] = rows
        # An optimizer of flat tensors has not been given the other run's gradients, and rounds by its own.
        has_own_update = any(own.foreign for own in self.sides(number).follower.ranks.values())
        if what in _TAKEN_OVER and not (what == kinds.LATE_WEIGHT and has_own_update):
            return [row for row in rows if row.excess > 1]
        return self._thresholds.judge(rows, is_update=what.startswith(_UPDATES))

    def widen(self) -> None:
        self._thresholds.widen()

    def excuse(self, rows: Iterable[Row], why: str) -> None:
        for row in rows:
            row.note = why

    def table(self) -> Iterator[Row]:
        places = {what: place for place, what in enumerate(_FIRST_IN_THE_TABLE)}
        for number, what in sorted(self.shown, key=lambda key: (key[0], places.get(key[1], len(places)))):
            yield from self.shown[number, what]
