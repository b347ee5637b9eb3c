"""Sweep one op: which of its samples meets which layout, dtype and variant, and the body that calls it."""

import itertools
import random
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from autotest._draw.aims import AIMS, HUGE, LARGE, MINUTE, TIED_EXTREMES, TINY, splits
from autotest._draw.choices import Kind, Recipe
from autotest._draw.values import DTYPES
from autotest._engine.outcome import Outcome
from autotest._engine.search.plans import Plan, echoes
from autotest._explore.samples import Sample, Samples, supports
from autotest._explore.variation import Variation
from autotest._program.replay import is_inexact
from autotest._proxy.case import Case, required_case
from autotest._proxy.target.errors import is_expected

_MOST_CYCLES = 3  # through all aims, for an op whose samples have many different arguments
_CANDIDATES = 48  # samples that are considered for one case
_TRIES = 3  # for one aim, while the reference rejects the case
_HOPELESS = 6  # cases from the start that the target declines, after which it has no rule for the op
# Integers go wrong in a pending sum first, so their few cases start there.
_INTEGER_AIMS = (2, 1, 10, 5, 3, 6, 8, 0, 9, 11, 12, 4, 7)
# By aim, the magnitudes with which a case is repeated.
_MAGNITUDES = {0: (LARGE, MINUTE), 1: (HUGE, TINY), 2: (LARGE,), 6: (LARGE,), 11: (HUGE, MINUTE)}
_INTEGER_CASES = 5
_IN_PLACE_CASES = 8
# What an op may cost, in the units of `Target.work`: to start with, and more for each cycle of aims.
_BUDGET, _BUDGET_PER_CYCLE = 70, 40
_FEWEST_CASES = 6


def call_sample(samples: Samples, number: int) -> Any:
    """The body of every case."""
    case = required_case("a sweep")
    pick = case.choices.pick
    options = samples.of(number, DTYPES[pick("dtype", Kind.SUBJECT, len(DTYPES))])
    sample = options[pick("sample", Kind.SAMPLE, len(options))]
    in_place = pick("in_place", Kind.SUBJECT, 2) and sample.in_place
    variation = Variation(case, sample, in_place or sample.function)
    if sample.must_raise:
        return _call_wrongly(case, variation, sample.must_raise)
    if not pick("as_it_is", Kind.SUBJECT, 2, lambda: 0):
        variation.draw_sizes()
        variation.draw_arguments()
    return variation.call(
        nonfinite=bool(pick("case.nonfinite", Kind.SPECIAL, 2, lambda: int(case.choices.rng.random() < 0.05)))
    )


def _call_wrongly(case: Case, variation: Variation, expectation: tuple[Any, str | None]) -> None:
    """Only the layouts vary, since the expected message may hold the sample's sizes and elements."""
    case.expectation = expectation
    try:
        variation.call()
    except Exception as error:
        if error is not case.rejection or not is_expected(error, expectation):
            raise
    else:
        with case.rejecting():
            raise LookupError("no error on copies of the arguments, which no longer share memory")


def _features(sample: Sample) -> list[Hashable]:
    """What may send a sample down another path of a sharding rule."""
    found: list[Hashable] = [
        ("variant", id(sample.info)),
        ("arguments", len(sample.leaves), *sample.arguments[1]),
    ]
    if sample.must_raise:
        found.append(("error", str(sample.must_raise)))
    for path, leaf in zip(sample.paths, sample.leaves, strict=True):
        if isinstance(leaf, torch.Tensor):
            found.append((path, leaf.ndim, not leaf.numel()))
        elif isinstance(leaf, bool | float | str | torch.dtype | None) or (
            type(leaf) is int and path.count("[") < 3
        ):
            found.append((path, repr(leaf)))
    return found


def cost_of(outcome: Outcome) -> float:
    return 1.3 + outcome.work + outcome.repeats * outcome.steps / 30


class Track:
    """The cases of one dtype, out of place or in place. Each seeks new pairs of feature and aim."""

    def __init__(
        self, samples: list[Sample], dtype: torch.dtype, in_place: bool, number: int, seed: str
    ) -> None:
        self.samples, self.dtype, self.number = samples, dtype, number
        self.fixed = {"dtype": DTYPES.index(dtype), "in_place": int(in_place)}
        self.features = {
            at: _features(sample) for at, sample in enumerate(samples) if sample.in_place or not in_place
        }
        self.met: Counter[Hashable] = Counter()
        self.rng = random.Random(f"{seed}/{number}")
        self.cases, self.cost = 0, 0.0
        self.compared = False
        self.fragile: set[int] = set()  # samples of which a variation has crashed the reference
        self.repeats: list[Recipe] = []
        self.first_sample: int | None = None
        self.skipped_aims = 0  # after the first case
        self.repeats_at_once = False

    @property
    def is_hopeless(self) -> bool:
        return not self.compared and self.cases >= _HOPELESS

    def cycles(self) -> int:
        values = Counter(feature[0] for feature in set().union(*self.features.values()))  # type: ignore[index]
        return min(max(values.values()), _MOST_CYCLES)

    def is_lead(self, first: torch.dtype) -> bool:
        """Whether it has a budget of its own, and is not just a few cases on the side."""
        return not self.fixed["in_place"] and (self.dtype == first or is_inexact(self.dtype))

    def _next_sample(self, aim: int) -> int:
        def promise(at: int) -> float:
            features, tensors = self.features[at], self.samples[at].tensors.values()
            pairs = [1 / (1 + self.met[feature, aim]) + 1 / (1 + self.met[feature]) for feature in features]
            novelty = (
                (sum(pairs) / len(pairs) + max(pairs)) / 2 + 1 / (1 + self.met[at]) + self.rng.random() / 4
            )
            # Nothing splits a scalar, and what has no elements has no wrong ones.
            roomy = max((tensor.ndim for tensor in tensors if tensor.numel() > 1), default=0)
            return novelty * (1 + min(roomy, 2) / 8 if roomy else 0.4 if splits(aim) else 0.9)

        best = max(self.rng.sample(list(self.features), min(len(self.features), _CANDIDATES)), key=promise)
        self.met.update([best, *self.features[best], *((feature, aim) for feature in self.features[best])])
        return best

    def next_cases(self) -> Plan:
        """A new case and its repeats. Those with other elements find all shardings cached, so are cheap."""
        cycle, aim = divmod(self.cases and self.cases + self.skipped_aims, AIMS)
        aim = aim if is_inexact(self.dtype) else _INTEGER_AIMS[aim]
        self.cases += 1
        for tries in range(_TRIES):
            # An even number of cycles apart, so that all tracks start with their first tensor in the lead.
            attempt = aim + AIMS * (cycle + 10_002 * (tries + _TRIES * self.number))
            sample = self._next_sample(aim) if self.first_sample is None else self.first_sample
            self.first_sample = None
            fixed = self.fixed | {"sample": sample, "as_it_is": int(sample in self.fragile)}
            if splits(aim) and (cycle + aim) % 2 == 0:  # the batch, for which most rules are written
                fixed |= {f"tensor{at}.dim0": 0 for at in self.samples[sample].tensors}
            outcome = yield Recipe(attempt, fixed)
            if outcome.faults and outcome.status == "rejected":
                self.fragile.add(sample)
            self.cost += cost_of(outcome)
            if outcome.counts:
                break
        if outcome.status == "checked":
            self.compared = True
            self.repeats += self._repeats(attempt, outcome, aim)
        # The main kinds of layout come first.
        while self.repeats and (self.repeats_at_once or self.cases >= _INTEGER_CASES):
            self.cost += cost_of((yield self.repeats.pop(0)))

    def _repeats(self, attempt: int, outcome: Outcome, aim: int) -> Iterator[Recipe]:
        made = outcome.choices[0]
        styles = [
            name for name in made if outcome.options[name].kind == Kind.STYLE and name.startswith("tensor")
        ]
        if outcome.faults or outcome.repeats:
            return
        if splits(aim) and styles and not made.get("in_place"):
            if made[styles[0]] != TIED_EXTREMES:
                yield Recipe(attempt, made | dict.fromkeys(styles, TIED_EXTREMES))
            if unmarked := [name for name in made if name.endswith(".arg0") and not made[name]]:
                yield Recipe(attempt, made | {unmarked[-1]: 1})
            if is_inexact(self.dtype) and not made["case.nonfinite"]:
                yield Recipe(
                    attempt, made | {"case.nonfinite": 1, styles[0].replace("style", "nonfinite"): 1}
                )
        scalable = [name for name in made if name.startswith("tensor") and name.endswith(".magnitude")]
        if outcome.is_clean and scalable and not made.get("in_place"):
            for magnitude in _MAGNITUDES.get(aim, ()):
                yield Recipe(attempt, made | dict.fromkeys(scalable, magnitude))
        if outcome.is_clean and self.cases % 3 == 2:
            yield from echoes(attempt, outcome, 2)


def dtypes_for(
    samples: Samples, number: int, wanted: Sequence[torch.dtype], with_complex: bool = False
) -> list[torch.dtype]:
    """Unless the user chose: float32 and int64, or else whichever the op takes."""
    subject = samples.subjects[number]
    if samples.errors:
        return [torch.float32]  # which stands for whatever the error inputs have
    defaults = (torch.float32, torch.int64, torch.complex64)[: 2 + with_complex]
    usual = [dtype for dtype in wanted or defaults if supports(subject, dtype)]
    others = [] if wanted else [dtype for dtype in (torch.complex64, *DTYPES) if supports(subject, dtype)]
    return usual or others[:1]


def plan_cases(
    samples: Samples, number: int, dtypes: Sequence[torch.dtype], depth: int | None, seed: str
) -> Plan:
    """`depth` multiplies the usual number of cases. Without one, the plan has no end."""
    shares: dict[Track, float] = {}
    for (order, dtype), in_place in itertools.product(enumerate(dtypes), (False, True)):
        options = samples.of(number, dtype)
        if any(option.in_place or not in_place for option in options):
            # In place it draws the same as out of place, and so finds most of backward cached.
            track = Track(options, dtype, in_place, order, seed)
            if order and not is_inexact(dtype):
                shares[track] = _INTEGER_CASES / (1 + in_place)
            else:
                shares[track] = _IN_PLACE_CASES if in_place else AIMS * track.cycles()
    leads = [track for track in shares if track.is_lead(dtypes[0])]
    budget = sum(_BUDGET + _BUDGET_PER_CYCLE * track.cycles() for track in leads or list(shares)[:1])

    def is_open(track: Track) -> bool:
        if depth is None:
            return True
        overspent = sum(share.cost for share in shares) / (budget * depth)
        # However slow the op, its first cases cover the main kinds of layout.
        owed = _FEWEST_CASES * depth if track in leads and overspent < 3 else 0
        return not track.is_hopeless and track.cases < (shares[track] * depth if overspent < 1 else owed)

    while tracks := list(filter(is_open, shares)):
        yield from min(tracks, key=lambda track: track.cases / shares[track]).next_cases()
