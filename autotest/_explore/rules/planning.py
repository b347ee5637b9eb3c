"""Which cases an overload gets: each strategy that its rule offers, layouts near those, and drawn ones."""

import itertools
import random
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from autotest import sbp
from autotest._catalog.overloads import parameters_of
from autotest._core.findings import Tally
from autotest._draw.aims import AIMS, TIED_EXTREMES, WITH_EDGES
from autotest._draw.choices import Kind, Recipe
from autotest._draw.layouts import PARTIALS, choices_for_axis
from autotest._engine.outcome import Outcome
from autotest._engine.search.plans import Plan
from autotest._explore.rules.calling import ASKS, CHANGES, type_changes
from autotest._explore.rules.samples import RuleSamples
from autotest._explore.rules.subjects import Overload
from autotest._explore.samples import Sample
from autotest._explore.sweep import Track, cost_of

_DRAWN = 66  # calls that all ops with one rule and one signature share
_FEWEST, _MOST, _DECOMPOSED = 3, 26, 13  # calls of one op
_COST_PER_CALL = 20  # in the units of `Target.work`, with all that follows from it
_AGAIN, _NEAR = 3, 2  # for each call: strategies that have been tried before, and layouts next to one
_TIES = 4  # draws for each call that gives indices; in a narrow tensor only one of the two extremes is tied
_MOST_EMPTY = 16  # samples with a size of zero, which run once as they are
_MOST_NEW = 150  # strategies for one call


def _roomiest(samples: Sequence[Sample]) -> int:
    """The sample for which a rule can offer the most: its tensors have dimensions to split."""

    def room(at: int) -> tuple[int, int, int]:
        sizes = [
            sum(size > 1 for size in tensor.shape) if tensor.numel() else 0
            for tensor in samples[at].tensors.values()
        ]
        return sum(min(count, 2) for count in sizes), -abs(max(sizes, default=0) - 3), -at

    return max(range(len(samples)), key=room)


class RulePlan:
    """The cases of one overload. `tally.strategies` counts those of each strategy."""

    def __init__(self, samples: RuleSamples, number: int, tally: Tally, depth: int | None, seed: str) -> None:
        """`depth` multiplies the usual number of cases. Without one, the plan has no end."""
        self._samples, self._number, self._tally, self._seed = samples, number, tally, seed
        info: Overload = samples.subjects[number].infos[0]
        usual = min(max(_DRAWN // info.alike, _FEWEST), _MOST) if info.is_registered else _DECOMPOSED
        # The rule of a form with `out` is mostly the plain form's.
        if any(parameter.is_out for parameter in parameters_of(info.op)):
            usual = max(usual // 4, _FEWEST)
        self._calls, self._is_endless = usual * (depth or 1), depth is None
        self._is_common = usual == _FEWEST and depth == 1
        self._rng, self._cost = random.Random(seed), 0.0
        self._tried = Counter[tuple[str, int]]()

    def cases(self, dtypes: Sequence[torch.dtype]) -> Plan:
        shares = self._tracks(dtypes)
        while tracks := [share for share in shares if self._is_open(share, shares[share])]:
            track = min(tracks, key=lambda each: each.cases / shares[each])
            drawn, outcome, asks = track.next_cases(), None, True
            while True:
                try:
                    recipe = drawn.send(outcome)  # type: ignore[arg-type]
                except StopIteration:
                    break
                outcome = yield Recipe(recipe.attempt, recipe.fixed | {ASKS: int(asks)})
                self._cost += cost_of(outcome)
                if asks and outcome.counts and outcome.notes and not outcome.faults:
                    yield from self._following(track, recipe.attempt, outcome)
                asks &= not outcome.counts
        yield from self._without_elements(next(iter(shares)))

    def _without_elements(self, track: Track) -> Plan:
        """Drawn cases avoid these samples, which have no wrong elements. But a rule may trip over a zero."""
        empty = [
            at
            for at, sample in enumerate(track.samples)
            if not all(map(torch.numel, sample.tensors.values()))
        ]
        for at in () if self._is_common else empty[-_MOST_EMPTY:]:
            yield Recipe(0, track.fixed | {"sample": at, "as_it_is": 1, ASKS: 0})

    def _tracks(self, dtypes: Sequence[torch.dtype]) -> dict[Track, float]:
        """Ops that get few cases start at different kinds of layout, so that their rule meets them all."""
        shares: dict[Track, float] = {}
        for order, dtype in enumerate([*dtypes, dtypes[0]]):
            samples, is_last = self._samples.of(self._number, dtype), order == len(dtypes)
            if not is_last or any(any(type_changes(sample)) for sample in samples):
                track = Track(samples, dtype, False, order, self._seed)
                track.first_sample, track.repeats_at_once = _roomiest(samples), True
                track.skipped_aims = self._rng.randrange(AIMS) * (self._calls < AIMS or is_last)
                track.fixed[CHANGES] = int(is_last)
                shares[track] = max(self._calls / (4 if order else 1), 1)
        return shares

    def _is_open(self, track: Track, share: float) -> bool:
        if self._is_endless or not track.cases:
            return True
        return track.cases < share and not track.is_hopeless and self._cost < self._calls * _COST_PER_CALL

    def _following(self, track: Track, attempt: int, outcome: Outcome) -> Plan:
        """The same call in other layouts. Its other choices stay, so the rule offers the same."""
        made, told, counts = outcome.choices[0] | {ASKS: 0}, outcome.notes[0], self._tally.strategies
        for name, _ in told["strategies"]:
            counts.setdefault(name, 0)
        # What is right for one dtype may be wrong for another, but only if terms are involved.
        usable = [
            ((name, track.number if "P(" in name else 0), fixed)
            for name, fixed in told["strategies"]
            if fixed
        ]
        new = [strategy for strategy in usable if not self._tried[strategy[0]]][:_MOST_NEW]
        # Those that are not all broadcast.
        sharded = (strategy for strategy in usable if strategy not in new and "(" in strategy[0][0])
        again = sorted(sharded, key=lambda strategy: self._tried[strategy[0]])
        ties = {name: TIED_EXTREMES for name, choice in outcome.options.items() if choice.kind == Kind.STYLE}
        for key, fixed in [*new, *again[: 0 if self._is_common else _AGAIN]]:
            self._tried[key] += 1
            first = yield Recipe(attempt, made | fixed | (ties if self._tried[key] > 1 else {}))
            counts[key[0]] += first.counts
            self._cost += cost_of(first)
            if first.is_clean and not first.repeats and self._tried[key] == 1:
                self._cost += cost_of((yield Recipe(attempt, _with_other_elements(first))))
        for _ in range(1 if self._is_common else _NEAR) if usable else ():
            near = self._rng.choice(usable)[1] | self._moved(self._rng.choice(told["operands"]))
            self._cost += cost_of((yield Recipe(attempt, made | near)))
        if told.get("gives_indices"):
            yield from self._with_ties(attempt, made | ties, told["operands"][0][0])
        if track.number == 0 and track.cases == 1:
            yield from self._with_empty_shards(attempt, outcome)

    def _with_ties(self, attempt: int, made: dict[str, int], operand: list[Any]) -> Plan:
        """Split the last dimension, along which the order of the ranks is not that of the elements.

        The rule need not offer that, since a handler may take the call before it.
        """
        name, ndim = operand
        for more in range(_TIES if ndim and f"{name}.seed" in made else 0):
            elements = {f"{name}.seed": made[f"{name}.seed"] + more, "case.nonfinite": 0}
            last = choices_for_axis(name, 0, sbp.split(ndim - 1))
            self._cost += cost_of((yield Recipe(attempt, made | elements | last)))

    def _with_empty_shards(self, attempt: int, outcome: Outcome) -> Plan:
        """The smallest sizes, and one operand split although the others are not."""
        made, operands = outcome.choices[0], outcome.notes[0]["operands"]
        zeros = (name for name in made if outcome.options[name].kind in (Kind.SIZE, Kind.LAYOUT))
        smallest = made | dict.fromkeys([*zeros, ASKS], 0)
        for operand in operands[-1:] if self._is_common else operands:
            split = (choices_for_axis(name, 0, sbp.split(0)).items() for name, _ in operand)
            yield Recipe(attempt, smallest | dict(itertools.chain(*split)))

    def _moved(self, operand: list[Any]) -> dict[str, int]:
        """Choices for another layout of one argument, which the target then has to move or to refuse."""
        splits = [sbp.split(dim) for dim in range(min(ndim for _, ndim in operand))]
        kind = self._rng.choice(
            [*splits, sbp.broadcast, sbp.partial_sum, sbp.partial_sum, self._rng.choice(PARTIALS)]
        )
        return {key: choice for name, _ in operand for key, choice in choices_for_axis(name, 0, kind).items()}


def _with_other_elements(outcome: Outcome) -> dict[str, int]:
    """Bounds, ties and what is not finite, without which a wrong strategy of `isinf` or `max` looks right."""
    made = outcome.choices[0]
    styles = [name for name in made if outcome.options[name].kind == Kind.STYLE]
    seeds = {name: made[name] + 1 for name in made if outcome.options[name].kind == Kind.SEED}
    special = {name.replace("style", "nonfinite"): 3 for name in styles[:1]} | {"case.nonfinite": 1}
    return made | seeds | dict.fromkeys(styles, WITH_EDGES) | special
