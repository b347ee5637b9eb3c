"""Shrink each finding to the fewest settings that show it, and tell which findings are one.

Shrinking puts settings back to their first values. What it tries are combinations like any other, so it keeps
no state: a finding is shrunk once it has no smaller combination left to try.
"""

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from autotest._core.findings import Finding
from autotest._runs.search.results import Results
from autotest._runs.search.space import Combination, Space, changed, is_within, keeping

_MOST_DETOURS = 32  # around combinations that cannot tell, for one finding


@dataclass
class Fault:
    """A finding, in a combination of which no part has shown it."""

    combination: Combination
    finding: Finding
    variants: list["Fault"] = field(default_factory=list)  # other sightings of it, which are not reported

    def explains(self, combination: Combination, finding: Finding) -> bool:
        return any(
            own.finding.identity == finding.identity and is_within(own.combination, combination)
            for own in (self, *self.variants)
        )


def smallest_sightings(results: Results) -> list[Fault]:
    """Those with fewer changes, and then with earlier values, come first."""
    smallest: list[Fault] = []
    for combination in sorted(results.verdicts, key=lambda own: (len(changed(own)), own)):
        for finding in results.findings(combination):
            if not any(fault.explains(combination, finding) for fault in smallest):
                smallest.append(Fault(combination, finding))
    return smallest


def distinct_faults(results: Results) -> list[Fault]:
    """Each once. `ranks=4` is a variant of `ranks=2`, if both show the same finding.

    `LOSS=dpo` is none of `LOSS=kto` if that setting is for both runs, since those may share no code.

    A variant may also add settings to a fault and show the same kind in another tensor, since
    precision and sharding decide in which tensor a difference is seen first.
    """
    faults: list[Fault] = []
    for sighting in smallest_sightings(results):
        related = [
            fault
            for fault in faults
            if any(_is_variant(results.space, sighting, own) for own in (fault, *fault.variants))
        ]
        if not related:
            faults.append(sighting)
            continue
        first, *others = related
        first.variants.append(sighting)
        for other in others:
            if _are_alike(first, other):  # the sighting links them
                first.variants += [other, *other.variants]
                faults.remove(other)
    return faults


def _are_alike(one: Fault, other: Fault) -> bool:
    return one.finding.identity == other.finding.identity and changed(one.combination) == changed(
        other.combination
    )


def _is_variant(space: Space, sighting: Fault, earlier: Fault) -> bool:
    own, theirs = sighting.combination, earlier.combination
    if _are_alike(sighting, earlier):
        others = [space.settings[at] for at in changed(own) if own[at] != theirs[at]]
        is_same_step = sighting.finding.optimizer_step == earlier.finding.optimizer_step
        return len(others) == 1 and (others[0].is_numeric or (is_same_step and not others[0].is_for_both))
    kinds = [(fault.finding.kind, fault.finding.error_type) for fault in (sighting, earlier)]
    return kinds[0] == kinds[1] and own != theirs and is_within(theirs, own)


def shrinking_steps(results: Results) -> Iterator[Combination]:
    """For each finding that may need fewer settings, the best combination to try."""
    sightings = smallest_sightings(results)
    for fault in sightings:
        if steps := list(untried_parts(results, fault.combination)):
            steps.sort(key=lambda step: _passes(results, step))
            yield next(_guesses(results, fault, sightings), steps[0])


def untried_parts(results: Results, combination: Combination) -> Iterator[Combination]:
    """The combinations with one change less.

    One that was refused, or that shows another finding, does not clear its own parts, so those follow: a
    script may accept `ranks=2` only together with `TP=2`.
    """
    waiting, seen, detours = deque([combination]), {combination}, 0
    while waiting:
        larger = waiting.popleft()
        changes = changed(larger)
        for kept in itertools.combinations(changes, len(changes) - 1) if changes else ():
            part = keeping(larger, kept)
            if part in seen:
                continue
            seen.add(part)
            if results.is_open(part):
                yield part
            elif not (part in results.verdicts and results.has_passed(part)) and detours < _MOST_DETOURS:
                detours += 1
                waiting.append(part)


def _guesses(results: Results, fault: Fault, sightings: list[Fault]) -> Iterator[Combination]:
    """Short cuts: only the settings that all its sightings change, or those of a sighting that is shrunk."""
    alike = [own.combination for own in sightings if own.finding.identity == fault.finding.identity]
    shrunk = [changed(own) for own in alike if not any(untried_parts(results, own))]
    common = [at for at in changed(fault.combination) if all(own[at] for own in alike)]
    for settings in (*shrunk, common):
        guess = keeping(fault.combination, settings)
        if settings and changed(guess) == settings and results.is_open(guess) and not _passes(results, guess):
            yield guess


def _passes(results: Results, part: Combination) -> int:
    """How many combinations with these changes have passed. One is enough to make a finding unlikely."""
    return sum(is_within(part, own) and results.has_passed(own) for own in results.verdicts)
