"""Choose the combination that is expected to try the most new pairs of values, and then of triples."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Collection, Sequence

from autotest._runs.search.results import Results
from autotest._runs.search.space import Choice, Combination, Pair, is_within, pairs_in

_CLIMBS = 8  # from different starts, for one choice
_TRIES_OF_A_PAIR = 2  # before it waits for the other combinations
_WORTH_OF_A_TRIPLE = 0.01  # a pair's is 1
_SLIM_CHANCE = 0.001


class Covering:
    """One choice of a greedy covering array. Combinations that are `running` are expected to pass.

    A pair that was only in refused combinations is still wanted, and is also a suspect. The blame for each
    refusal is shared among its suspects, so it gathers on the pair that the script refuses, while the others
    are covered without it.
    """

    def __init__(self, results: Results, running: Collection[Combination], seed: int) -> None:
        self._results, self._running = results, running
        self._random = random.Random(f"{seed} {len(results.verdicts) + len(running)}")
        self._covered = results.covered_pairs() | {pair for own in running for pair in pairs_in(own)}
        self._tries: Counter[Pair] = Counter()
        self._chances: dict[Pair, float] = {}  # that the script accepts a suspect
        for combination in results.verdicts:
            suspects = [pair for pair in pairs_in(combination) if pair not in self._covered]
            self._tries.update(suspects)
            for pair in suspects:
                chance = self._chances.get(pair, 1.0) * (1 - 1 / len(suspects))
                self._chances[pair] = max(chance, _SLIM_CHANCE)
        self._triples: set[tuple[Choice, ...]] | None = None
        self._faults: Sequence[Combination] = ()

    def for_new_pairs(self) -> Combination | None:
        """None once each pair is covered, or has had its tries."""
        wanted = [pair for pair in self._uncovered() if self._tries[pair] < _TRIES_OF_A_PAIR]
        return self._best(wanted)

    def for_the_rest(self, faults: Sequence[Combination]) -> Combination | None:
        """A fault may hide another. So pairs now count only if they have passed, and `faults` come last."""
        passed = [*filter(self._results.has_passed, self._results.verdicts), *self._running]
        self._covered = {pair for own in passed for pair in pairs_in(own)}
        self._triples = {triple for own in passed for triple in itertools.combinations(enumerate(own), 3)}
        self._faults = faults
        first = next((own for own in self._results.open_combinations() if own not in self._running), None)
        if first is None:
            return None
        wanted = [pair for pair in self._uncovered() if not self._is_faulty(self._smallest_with(pair))]
        starts = [first, *(self._random_with(()) for _ in range(_CLIMBS))]
        found = [self._best(wanted), *(self._climb(start, ()) for start in starts)]
        return max((own for own in found if own is not None), key=self._worth)

    def _uncovered(self) -> list[Pair]:
        return [pair for pair in self._results.space.pairs() if pair not in self._covered]

    def _best(self, wanted: list[Pair]) -> Combination | None:
        """Among a few combinations that each have one of these pairs."""
        self._random.shuffle(wanted)
        climbed = (self._climb(self._random_with(pair), pair) for pair in wanted)
        found = itertools.islice((own for own in climbed if self._worth(own) > 0), _CLIMBS)
        return max(found, key=self._worth, default=None)

    def _smallest_with(self, pair: Pair) -> Combination:
        return tuple(dict(pair).get(at, 0) for at in range(len(self._results.space.settings)))

    def _random_with(self, fixed: Sequence[Choice]) -> Combination:
        drawn = [self._random.randrange(len(setting.values)) for setting in self._results.space.settings]
        return tuple(dict(fixed).get(at, value) for at, value in enumerate(drawn))

    def _climb(self, combination: Combination, fixed: Sequence[Choice]) -> Combination:
        """Give each free setting in turn its best value."""
        settings = self._results.space.settings
        free = [at for at in range(len(settings)) if at not in dict(fixed)]
        for at in self._random.sample(free, len(free)):
            values = [combination[at], *range(len(settings[at].values))]
            options = dict.fromkeys((*combination[:at], value, *combination[at + 1 :]) for value in values)
            combination = max(options, key=self._worth)
        return combination

    def _is_faulty(self, combination: Combination) -> bool:
        return any(is_within(fault, combination) for fault in self._faults)

    def _worth(self, combination: Combination) -> float:
        """Zero only for one that cannot be chosen."""
        if combination in self._running or not self._results.is_open(combination):
            return 0.0
        pairs = [pair for pair in pairs_in(combination) if pair not in self._covered]
        gain = len(pairs) + _WORTH_OF_A_TRIPLE
        if self._triples is not None:
            triples = itertools.combinations(enumerate(combination), 3)
            gain += _WORTH_OF_A_TRIPLE * sum(triple not in self._triples for triple in triples)
        chance = math.prod(self._chances.get(pair, 1.0) for pair in pairs)
        # A run that is compared with itself can show little.
        if self._is_faulty(combination) or combination == self._results.space.reference_of(combination):
            chance *= _SLIM_CHANCE
        return max(gain * chance, math.ulp(0))
