"""Judge what the optimizer does in one step: its settings, its state and its update."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from autotest._runs.comparing import differences as kinds
from autotest._runs.comparing import symptoms
from autotest._runs.comparing.rows import Row, What
from autotest._runs.comparing.scales import Scales
from autotest._runs.comparing.sides import Sides
from autotest._runs.comparing.terms import keys_with_terms
from autotest._runs.comparing.weights import Pair, WeightRow, pairs_of, state_names
from autotest._runs.comparing.wholes import Aspect
from autotest._runs.sightings import Sighting, Stage, also, named, sighting
from autotest._runs.watching.settings import show

_COUNTER, _BEFORE, _AFTER = "step counter", Aspect("before", "weight"), Aspect("after", "weight")
_FEWEST, _ROOM = 64, 0.25  # elements and share, for an update that is within each element's rounding
Values = dict[str, tuple[Any, Any, list[int]]]  # by weight: the run's, the reference's, and the run's ranks


def _is_same(one: Any, two: Any) -> bool:
    """A learning rate may be kept as a float32 tensor."""
    if isinstance(one, list) and isinstance(two, list):
        return len(one) == len(two) and all(map(_is_same, one, two))
    if isinstance(one, float) and isinstance(two, float):
        return math.isclose(one, two, rel_tol=1e-6)
    return one == two or one is None or two is None


def _is_warm_up(values: list[Any]) -> bool:
    """While a value grows in proportion to the step, a faster schedule is the same as a factor."""
    slopes = [value / step for step, value in enumerate(values[1:], 1) if isinstance(value, float)]
    return not values[0] and all(_is_same(slope, slopes[0]) for slope in slopes)


def _settings(sides: Sides, pair: Pair) -> Iterator[tuple[str, Any, Any, int]]:
    """Each setting's name, its value in the run and in the reference, and the run's rank."""
    key, own = pair.held.piece.key, sides.follower.ranks[pair.rank]
    ours = own.settings.get(key, {}) | {_COUNTER: pair.held.counter or 0.0}
    has_counter = key in own.after and own.after[key].counter is not None
    for rank, held in pair.source.helds(sides.leader, _BEFORE):
        other = sides.leader.ranks[rank]
        theirs = dict(other.settings.get(held.piece.key, {}))
        if has_counter and (after := other.after.get(held.piece.key)) and after.counter is not None:
            theirs[_COUNTER] = held.counter or 0.0
        for name in (name for name in ours if name in theirs):
            yield name, *sides.ordered(theirs[name], ours[name]), sides.ordered(rank, pair.rank)[0]


class StepJudge:
    """A weight whose settings differ in a known way is left alone for the rest of the step."""

    def __init__(self, scales: Scales, number: int, excused: set[str]) -> None:
        """`excused` has the weights that a known finding of the last step was about, and gets this step's."""
        self._scales, self._number, self._sides = scales, number, scales.sides(number)
        self._earlier, self._excused = set(excused), excused
        self._is_resume = number == self._sides.pairing.leader.resumes_at
        excused.clear()

    def sightings(self) -> Iterator[Sighting]:
        yield from self._missed()
        yield from self._wrong_settings()
        if self._number > 1:  # a master copy was made before the follower got its weights
            yield from self._wrong_rows(kinds.HELD_WEIGHT, Stage.OPTIMIZER, self._earlier)
        names = state_names(self._sides)
        for name in names:
            yield from self._wrong_rows(kinds.state(name, is_early=True), Stage.OPTIMIZER, self._earlier)
        for name in names:
            yield from self._wrong_rows(kinds.state(name), Stage.OPTIMIZER)
        yield from self._wrong_rows(kinds.UPDATE, Stage.UPDATE)
        yield from self._wrong_rows(kinds.LATE_WEIGHT, Stage.UPDATE)

    def _missed(self) -> Iterator[Sighting]:
        """A weight that only one run's optimizer steps, and that the other run leaves as it is."""
        sides, stepped, missed = self._sides, pairs_of(self._sides, "after"), defaultdict(list)
        for key, pairs in pairs_of(sides, "before").items():
            is_ours, is_theirs = key in stepped, bool(pairs[0].source.helds(sides.leader, _AFTER))
            step = sides.leader if is_ours else sides.follower
            places = pairs[0].source.units[0].places if is_ours else [(key, pair.rank) for pair in pairs]
            ends = [(own.start.get(k), own.end.get(k)) for k, rank in places if (own := step.ranks.get(rank))]
            is_unchanged = all(not (start and end) or start.weight == end.weight for start, end in ends)
            has_foreign = any(own.foreign for own in step.ranks.values())
            if (
                is_ours != is_theirs
                and is_unchanged
                and not has_foreign
                and pairs[0].held.gradient
                and pairs[0].held.gradient.norm
            ):
                missed[sides.ordered(is_theirs, is_ours)[0]].append(key)
        for is_in_test, keys in missed.items():
            self._excused.update(keys)
            who = (
                "an optimizer steps {}, and none of the reference does"
                if is_in_test
                else "no optimizer steps {}, and the reference's does"
            )
            yield sighting(
                self._number,
                Stage.OPTIMIZER,
                "optimizer",
                keys[0],
                sides.test.ranks,
                f"in step {self._number}, {who.format(named(keys[0]))}",
                also(keys),
            )

    def _wrong_settings(self) -> Iterator[Sighting]:
        wrong: dict[str, Values] = defaultdict(dict)
        for key, pairs in pairs_of(self._sides, "before").items():
            for name, actual, expected, rank in (
                entry for pair in pairs for entry in _settings(self._sides, pair)
            ):
                if not _is_same(actual, expected):
                    wrong[name].setdefault(key, (actual, expected, []))[2].append(rank)
        for name, values in wrong.items():
            self._excused.update(keys := list(values))
            actual, expected, ranks = values[keys[0]]
            head = (
                f"in step {self._number}, the optimizer's {name} for {named(keys[0])} is "
                f"{show(actual)}, and the reference's is {show(expected)}"
            )
            is_ratio = (
                isinstance(actual, float)
                and isinstance(expected, float)
                and actual
                and expected
                and name != _COUNTER
            )
            shift = self._schedule(name, keys[0], actual) if name != _COUNTER else ""
            factor = float(f"{actual / expected:.6g}") if is_ratio and not shift else None
            lines = [
                head,
                shift or (symptoms.factor_text(factor, self._sides) if factor else ""),
                self._lost(name, actual),
                also(keys),
            ]
            yield sighting(self._number, Stage.OPTIMIZER, "optimizer", keys[0], ranks, *lines, factor=factor)

    def _schedule(self, name: str, key: str, actual: Any) -> str:
        """Whether the reference has this value in another step, or moves towards it at another pace."""
        pairing, history, ratios = self._sides.pairing, dict[int, Any](), list[float]()
        for number in range(1, min(len(pairing.leader.steps), len(pairing.follower.steps)) + 1):
            sides = self._scales.sides(number)
            entries = (
                entry for pair in pairs_of(sides, "before").get(key, ()) for entry in _settings(sides, pair)
            )
            own, due = next(((own, due) for other, own, due, _ in entries if other == name), (None, None))
            history[number] = due
            ratios += [own / due] if isinstance(own, float) and isinstance(due, float) and due else []
        is_scaled = len(ratios) > 2 and all(_is_same(ratio, ratios[0]) for ratio in ratios)
        if is_scaled and _is_warm_up(list(history.values())):
            return f"either it is {ratios[0]:.6g} times as large, or its warm-up goes that many times as fast"
        if is_scaled:
            return ""
        now, last = history[self._number], history.get(self._number - 1, "")
        same = [number for number, value in history.items() if value is not None and _is_same(value, actual)]
        if same:
            nearest = min(same, key=lambda number: abs(number - self._number))
            return (
                f"the reference has that value in step {nearest}, so the schedule runs "
                f"{'ahead' if nearest > self._number else 'behind'}"
            )
        if (
            all(isinstance(value, float) for value in (actual, now, last))
            and now != last
            and (pace := (actual - last) / (now - last)) > 0
        ):
            return (
                f"it has moved {pace:.3g} times as far since the last step, so the schedule runs "
                f"{'ahead' if pace > 1 else 'behind'}"
            )
        return ""

    def _lost(self, name: str, actual: Any) -> str:
        is_after_resume = self._number - (self._sides.pairing.leader.resumes_at or math.inf) in (0, 1)
        if name != _COUNTER:
            return (
                "the resume has lost the state of the scheduler, or the optimizer's settings"
                if is_after_resume
                else ""
            )
        if self._is_resume and not actual:
            rows = {
                state: self._scales.rows(self._number, kinds.state(state, is_early=True))
                for state in state_names(self._sides)
            }
            lost = [state for state, own in rows.items() if any(row.measure.dd for row in own)]
            return f"the resume has lost the optimizer's state: {', '.join([_COUNTER, *lost])}"
        return (
            "the resume has changed the step counter"
            if self._is_resume
            else "something has stepped or reset the optimizer, as get_state_dict does with a new one"
        )

    def _wrong_rows(
        self, what: What[WeightRow], stage: Stage, also_excused: set[str] | None = None
    ) -> Iterator[Sighting]:
        excused = self._excused | (also_excused or set())
        is_early = what == kinds.HELD_WEIGHT or what.endswith(kinds.EARLY)
        is_routine = is_early or what == kinds.LATE_WEIGHT  # mostly what was just compared
        wrong = self._scales.wrong(self._number, what, not is_routine, lambda row: row.name not in excused)
        if what == kinds.UPDATE:
            rows = [row for row in self._scales.rows(self._number, what) if row.name not in excused]
            wrong = [row for row in rows if row in wrong or _is_short(row)]
        if not wrong:
            return
        self._scales.shown[self._number, what] = [
            row for row in self._scales.rows(self._number, what) if row.name not in excused
        ]
        self._excused.update(keys := [row.name for row in wrong])
        row, factor = wrong[0], symptoms.factor_of(wrong[:1])
        lines = [
            f"in step {self._number}, the {what} for {named(row.name)} is the first to diverge: {row.figures}"
        ]
        if row.measure.swapped().size < 1e-6 * row.measure.size:
            lines.append("it is zero or missing, where the reference's is not")
        elif factor:
            lines.append(symptoms.factor_text(factor, self._sides))
        if is_early:
            lines.append(
                f"the resume has lost the {what.removesuffix(kinds.EARLY)}"
                if self._is_resume
                else "the script has changed it since the last step"
            )
        elif what == kinds.LATE_WEIGHT:
            lines.append(
                "no optimizer's step made that difference; the script has written to the weight itself"
            )
        elif keys_with_terms(self._sides.test):
            lines.append("the optimizer reduces the gradients itself, so look at that too")
        else:
            lines.append("both optimizers had the same weights, gradients, settings and state")
        kind = "value" if what == kinds.LATE_WEIGHT else "optimizer"
        yield sighting(self._number, stage, kind, row.name, row.ranks, *lines, also(keys), factor=factor)


def _is_short(row: Row) -> bool:
    """An update that is within each element's rounding still shows in how far all have moved together."""
    measure = row.measure
    if (
        row.excess > 1
        or measure.count < _FEWEST
        or measure.size < 0.2 * row.floor
        or abs(measure.factor - 1) <= _ROOM
    ):
        return False
    row.allowed = _ROOM * measure.size
    return True
