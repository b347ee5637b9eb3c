"""The case loop: run a body for all its cases, then minimise and file each distinct finding."""

import re
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from autotest._adapters import load_target
from autotest._draw.choices import Recipe
from autotest._engine.backends import backend_name
from autotest._engine.compiling import COMPILED, MOST_CASES, Compiling, worth_compiling
from autotest._engine.journal import Outcome
from autotest._engine.known import Entry
from autotest._engine.minimise import Minimiser
from autotest._engine.plans import Plan, taking_turns
from autotest._engine.references import load_counterparts
from autotest._engine.runner import Runner, TestRun
from autotest._engine.settings import Options
from autotest._engine.tokens import Token
from autotest._findings import OF_A_MODEL, Finding, add_calls
from autotest._proxy.patches import patched_torch
from autotest._ranks.link import Level

REJECTIONS_PER_CASE = 20
_HISTORY = 500  # how many cases back a finding's cause may lie


def run_test(
    test: TestRun,
    function: Callable[..., Any],
    body: Callable[[], Any],
    options: Options,
    *,
    is_global: bool,
    context: str = "",
    plan: Plan | None = None,
) -> None:
    """Run a test, or with a `context` a helper that a test calls. What it finds goes to `test.tally`."""
    if test.helpers_off:
        return
    invocation, test.invocations = test.invocations, test.invocations + 1
    runner = Runner(test, body, function, options, invocation, is_global)
    target = load_target(runner.target_name)
    if invocation == 0:
        target.reset()
    elif test.replay and test.replay.invocation != invocation:
        return
    else:
        test.link.exchange(Level.STEP, f"call {invocation} of a helper, {function.__name__}")
    if options.reference == "numpy":
        test.tally.reference = options.reference
        load_counterparts(test.link)
    test.tally.target, test.tally.version = target.name, target.version()
    known = [each for each in test.known if each.applies(target.name, target.version())]
    with patched_torch():
        _Loop(runner, plan or taking_turns(), context, known).run()


class _Loop:
    def __init__(self, runner: Runner, plan: Plan, context: str, known: list[Entry]) -> None:
        self.runner, self.test, self.plan = runner, runner.test, plan
        self.invocation, self.context, self.known = runner.invocation, context, known
        self.history: deque[Recipe] = deque(maxlen=_HISTORY)
        # By identity and layout class: the first finding, its case, and the cases before.
        self.sightings: dict[Any, tuple[Finding, Recipe, list[Recipe]]] = {}
        self.clean: list[tuple[Recipe, Outcome]] = []  # if there is a backend to compile some with

    def run(self) -> None:
        replay = self.test.replay
        if replay and replay.invocation == self.invocation:
            self._replay([Recipe(attempt, made) for attempt, made in replay.cases])
        elif self.runner.is_global:
            self._case(Recipe(0))
        else:
            self._cases(self.test.settings.cases or self.runner.options.n)
            self._compile_some()
        error, self.test.helpers_off = self.runner.error, self.runner.is_global
        try:
            for finding, recipe, history in sorted(
                self.sightings.values(), key=lambda each: len(each[0].layout_class)
            ):
                self._file(finding, recipe, history)
        finally:
            self.test.helpers_off = False
        if error is not None:
            raise error

    def _replay(self, recipes: list[Recipe]) -> None:
        outcome = self.runner.run(recipes, described=())
        if outcome.compiled:
            self._count_compiled(outcome)
        self._count(Outcome("checked") if outcome.compiled else outcome)
        for finding in outcome.findings:
            self._add(replace(finding, reproduces=True, earlier_cases=len(recipes) - 1), finding, recipes)

    def _cases(self, n: int) -> None:
        counted = rejected = 0
        outcome: Any = None
        while counted < n and rejected < REJECTIONS_PER_CASE * n and self.runner.error is None:
            try:
                recipe = self.plan.send(outcome)
            except StopIteration:
                return
            outcome = self._case(recipe)
            counted += outcome.counts
            rejected += outcome.status == "rejected"

    def _case(self, recipe: Recipe) -> Outcome:
        outcome = self.runner.run([recipe], counted=True, described=self.sightings)
        self._count(outcome)
        made = Recipe(recipe.attempt, outcome.choices[0])
        for finding in outcome.findings:
            key = finding.identity, finding.layout_class
            if key not in self.sightings or (
                self._entry(self.sightings[key][0]) and not self._entry(finding)
            ):
                self.sightings[key] = finding, made, list(self.history)
            if finding.kind == "hang":
                self.test.hangs.add(finding.op)
        if outcome.is_clean and self.runner.backend is not None and len(self.clean) < _HISTORY:
            self.clean.append((made, outcome))
        if self.runner.error is not None:
            seed, token = self.test.settings.seed, self._token([made])
            _add_note(self.runner.error, f"autotest: seed {seed}; replay with --autotest-replay={token}")
        if outcome.faults:
            self.history.clear()  # new workers know nothing of earlier cases
        else:
            self.history.append(recipe)
        return outcome

    def _count(self, outcome: Outcome) -> None:
        if not self.runner.options.check_values:  # a call with the right shape is not yet right
            self.test.tally.shapes_only += outcome.status == "checked"
            calls, outcome = outcome.calls, replace(outcome, calls={})
            add_calls(outcome.calls, calls, ("unsupported", "loud", "silent"))
        outcome.add_to(self.test.tally)

    def _compile_some(self) -> None:
        """Of the cases that are right in eager mode. A helper's share is spread over its calls, by layout."""
        if self.runner.backend is None or self.runner.error is not None:
            return
        progress, tally = self._progress(), self.test.tally
        tally.compiled.setdefault(backend_name(self.runner.backend), 0)
        if not self.clean:
            tally.not_compiled["no case was both checked and right in eager mode"] += 1
        cases = worth_compiling(self.clean, progress.tried, only_new=self.invocation > 0)
        while progress.cases < MOST_CASES and not progress.failed and (recipe := next(cases, None)):
            outcome = self.runner.run([recipe], described=self.sightings)
            self._count_compiled(outcome)
            for finding in outcome.findings:
                self.sightings.setdefault((finding.identity, finding.layout_class), (finding, recipe, []))
                progress.failed |= not self._entry(finding)
            if self.runner.error is not None:
                return

    def _progress(self) -> Compiling:
        asked = self.runner.options.check_graph is not None
        return self.test.compiling.setdefault(self.runner.function.__qualname__, Compiling(asked))

    def _count_compiled(self, outcome: Outcome) -> None:
        assert self.runner.backend is not None
        tally, compared = self.test.tally, outcome.compiled and outcome.status == "checked"
        self._progress().cases += compared
        tally.compiled[backend_name(self.runner.backend)] += compared
        if not compared:
            tally.not_compiled.update(outcome.reasons or ["its eager run went wrong the second time"])
        add_calls(tally.calls, outcome.calls, ("loud", "silent"))

    def _entry(self, finding: Finding) -> Entry | None:
        entries = [entry for entry in self.known if entry.matches(finding)]
        matched = self.test.tally.matched
        matched += [entry.number for entry in entries if entry.number not in matched]
        return entries[0] if entries else None

    def _twin(self, finding: Finding) -> Finding | None:
        """The filed finding that stands for this one too."""
        entry = self._entry(finding)
        for filed in self.test.tally.findings:
            if filed.identity == finding.identity and filed.known == bool(entry):
                same_fault = finding.kind in ("hang", "crash") and filed.ranks == finding.ranks
                same_fault |= finding.kind == "error" and _gist(filed) == _gist(finding) != ""
                if (
                    filed.reason == entry.reason
                    if entry
                    else same_fault or finding.layout_class in (filed.layout_class, *filed.seen_in)
                ):
                    return filed
        return None

    def _file(self, finding: Finding, recipe: Recipe, history: list[Recipe]) -> None:
        smallest, recipes = finding, [recipe]
        if not self._entry(finding) and not self._twin(finding) and finding.no_script != OF_A_MODEL:
            minimiser = Minimiser(
                self.runner,
                finding,
                lambda each: bool(self._entry(each)),
                lambda each: bool(self._twin(each)),
            )
            smallest, recipes = minimiser.minimise(recipe, history, self.test.spent.get(finding.identity, 0))
            self.test.spent[finding.identity] = self.test.spent.get(finding.identity, 0) + minimiser.calls
        self._add(smallest, finding, recipes)

    def _add(self, finding: Finding, sighted: Finding, recipes: list[Recipe]) -> None:
        filed = self._twin(finding)
        if filed is None:
            entry = self._entry(finding)
            filed = replace(
                finding,
                known=bool(entry),
                reason=entry.reason if entry else "",
                context=self.context,
                seen_in=[],
            )
            filed.replay = self._token(recipes)
            self.test.tally.findings.append(filed)
        if sighted.layout_class not in filed.seen_in:
            filed.seen_in.append(sighted.layout_class)

    def _token(self, recipes: list[Recipe]) -> str:
        cases = [(recipe.attempt, recipe.fixed) for recipe in recipes]
        test, settings = self.test, self.test.settings
        graph = settings.graph if COMPILED in recipes[-1].fixed else None
        return Token(
            test.name, self.invocation, settings.seed, test.link.size, settings.target, cases, graph
        ).encode()


def _gist(finding: Finding) -> str:
    """An error's message and place, without the sizes and layouts of its case."""
    text = finding.message.partition("the target raised ")[2]
    return re.sub(r"[\d\s,-]+", "", re.split(r"[\n(\[]", text)[0]) + text.rpartition("\n")[2]


def _add_note(error: BaseException, note: str) -> None:
    """`BaseException.add_note`, which Python 3.10 lacks; pytest shows notes there too."""
    error.__notes__ = [*getattr(error, "__notes__", []), note]
