"""From a finding's first sighting to the least that shows it: which cases, which choices, which steps."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from autotest._core.findings import SILENT_KINDS, Finding
from autotest._draw.choices import Choice, Recipe
from autotest._engine.compile.cases import COMPILED
from autotest._engine.outcome import Outcome
from autotest._engine.runner import Runner
from autotest._engine.search.shrink import Example, Exhausted, Shrinker
from autotest._engine.settings import Settings

_FEWEST = 1 / 12  # the share of its calls that a finding gets once others of its kind and op have used theirs
_STEPS_PER_CALL = 25  # a longer body uses up its calls faster
_WORK_PER_CALL = 25
_ELEMENTS_PER_CALL = 1 << 17
HUGE = 1 << 22  # elements in all tensors of a case, beyond which it is too slow to be run again and again
_CAPS_IF_HUGE = (0, 1, 2, 3, *(4**power - 1 for power in range(2, 11)))
_SMALL = 8  # elements
_MOST_WATCHED_STEPS = 2000
_MOST_CRASHES = 6  # each costs new workers
_MOST_COMPILED = 8  # cases, for all findings of one kind and op


def _without_numbers(name: str) -> str:
    return re.sub(r"\b\d+\b", "*", name)


class Minimiser:
    """Reproduces one finding, shrinks it within a budget of calls, and has its script written.

    `choices` is what is known of the failing case's. `is_known` says whether the known-findings file has a
    finding, and `reported` whether one of that identity and layout class has been minimised already.
    """

    def __init__(
        self,
        runner: Runner,
        finding: Finding,
        choices: dict[str, Choice],
        is_known: Callable[[Finding], object],
        reported: Callable[[Finding], object],
    ) -> None:
        self.runner, self.finding = runner, finding
        self._is_known, self._reported = is_known, reported
        self.calls = 0.0
        settings = runner.test.settings
        self._budget = settings.silent_calls if finding.kind in SILENT_KINDS else settings.loud_calls
        self._most: float = Settings.silent_calls  # to reproduce it at all
        self._outcome = Outcome("checked")
        self._choices = dict(choices)
        self._elements = 0  # of the last try
        self._last, self._needs = finding, list[int]()

    def minimise(
        self, recipe: Recipe, history: Sequence[Recipe], spent: float
    ) -> tuple[Finding, list[Recipe]]:
        """`history` has the cases that ran before, oldest first. `spent`: the calls that its kin took."""
        if self.finding.kind == "hang":  # every try would take the whole timeout
            return self.finding, [recipe]
        try:
            recipes = self._reproduce(recipe, list(history))
        except Exhausted:
            recipes = None
        if recipes is None:
            return replace(self.finding, reproduces=False), [recipe]
        self.calls, self._most = 0, max(self._budget * _FEWEST, self._budget - spent // 2)

        def with_choices(example: Example) -> list[Recipe]:
            mark = {COMPILED: 1} if self.finding.backend else {}
            return [
                Recipe(recipe.attempt, made | mark) for recipe, made in zip(recipes, example, strict=True)
            ]

        def reproduce(example: Example) -> Example | None:
            if self._reported(self._last):
                raise Exhausted
            return self._outcome.choices if self._shows(with_choices(example)) else None

        is_large = self._outcome.elements > _ELEMENTS_PER_CALL
        shrinker = Shrinker(self._outcome.choices, self._choices, reproduce)
        smallest = with_choices(shrinker.shrink(self._is_small, is_large))
        needs_script = not self.finding.of_model and not self._reported(self._last)
        if needs_script and not self._describe(smallest):
            return replace(self.finding, reproduces=False), [recipe]
        return replace(self._last, reproduces=True, earlier_cases=len(smallest) - 1), smallest

    def minimise_huge(self, recipe: Recipe, spent: float) -> tuple[Finding, list[Recipe]]:
        """It is shrunk only if it also fails with smaller sizes, which are tried from the smallest up."""
        smaller: list[Recipe] = []

        def reproduce(example: Example) -> Example | None:
            tried = Recipe(recipe.attempt, example[0])
            if self._shows([tried], described=True):
                smaller.append(tried)
            if smaller or self._elements > HUGE // 4:
                raise Exhausted
            return None

        if self.finding.kind != "hang":
            with suppress(Exhausted):
                Shrinker([recipe.fixed], self._choices, reproduce).cap_sizes(_CAPS_IF_HUGE)
        if not smaller:
            return self.finding, [recipe]
        if self._outcome.elements > HUGE:
            return replace(self._last, reproduces=True), smaller
        self.calls = 0
        return self.minimise(smaller[0], [], spent)

    @property
    def models(self) -> list[dict[str, Any]]:
        """The tables of `check_model` in the smallest case."""
        return self._outcome.models

    def _is_same(self, finding: Finding) -> bool:
        """A smaller model has the fault in a layer with another number."""
        if finding.of_model and _without_numbers(finding.op) == _without_numbers(self.finding.op):
            finding = replace(finding, op=self.finding.op)
        return finding.identity == self.finding.identity

    def _is_small(self) -> bool:
        return self.finding.of_model or all(math.prod(given.shape) <= _SMALL for given in self._last.inputs)

    def _shows(self, recipes: list[Recipe], described: bool = False, watch: bool = False) -> bool:
        """A run in which the finding is `described` may be the last, so it is made whatever it costs."""
        if self.calls >= self._most and not described:
            raise Exhausted
        outcome = self.runner.run(
            recipes, focus=self.finding.op, described=() if described else None, watch=watch
        )
        self._elements = outcome.elements
        self._choices.update(outcome.options)
        steps = outcome.steps * (1 + outcome.repeats / 6)
        cost = steps / _STEPS_PER_CALL, outcome.work / _WORK_PER_CALL, outcome.elements / _ELEMENTS_PER_CALL
        self.calls += max(1, *cost) * min(len(recipes), 4)
        self.calls += sum(self._most / (1 if kind == "hang" else _MOST_CRASHES) for kind in outcome.faults)
        self.calls += outcome.compiled * self._budget / _MOST_COMPILED
        for finding, needs in zip(outcome.findings, outcome.needs, strict=True):
            # Sliding into a known finding would hide this one.
            # Its cause is known only in a watched run, and then it is for the caller to decide.
            if self._is_same(finding) and not self._is_known(replace(finding, cause=None)):
                self._last, self._outcome, self._needs = finding, outcome, needs
                return True
        return False

    def _reproduce(self, recipe: Recipe, history: list[Recipe]) -> list[Recipe] | None:
        """The case alone or, if a cache carries the bug over, after as few earlier cases as will do."""
        echoed = [earlier for earlier in history[:-1] if earlier.attempt == recipe.attempt][:1]
        for earlier in ([], history[-1:], *[echoed] * len(echoed)):
            if self._shows([*earlier, recipe]):
                return [*earlier, recipe]
        if len(history) < 2 or not self._shows([*history, recipe]):
            return None
        span = len(history)
        while span > 1:
            span, start = (span + 1) // 2, 0
            while start < len(history) > 1:
                rest = history[:start] + history[start + span :]
                if rest and self._shows([*rest, recipe]):
                    history = rest
                else:
                    start += span
        return [*history, recipe]

    def _describe(self, recipes: list[Recipe]) -> bool:
        """Write the script from the fewest steps that still fail: those that the failing one depends on, or
        those of all calls of its op, or all. The same run finds the cause, if it can be watched."""
        related, needs, steps = self._outcome.related, self._needs, self._outcome.steps
        choices: list[list[list[int] | None]] = [[None] * (len(recipes) - 1) + [list(range(steps))]]
        if needs:
            choices[:0] = [[*related[:-1], needs], [*related[:-1], sorted({*needs, *related[-1]})]]
        is_watched = self.runner.can_explain(self.finding) and steps <= _MOST_WATCHED_STEPS
        return any(
            self._shows(
                [replace(recipe, only=only) for recipe, only in zip(recipes, kept, strict=True)], True, watch
            )
            for watch in (True, False)[not is_watched :]
            for kept in choices
        )
