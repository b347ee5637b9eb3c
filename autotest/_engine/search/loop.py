"""The case loop: run a body for all its cases, then minimise and file each distinct finding."""

import re
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from autotest._adapters import load_target
from autotest._core.findings import Finding, add_calls
from autotest._core.world import world
from autotest._draw.choices import Choice, Recipe
from autotest._engine.case.references import load_counterparts
from autotest._engine.compile.backends import backend_name
from autotest._engine.compile.cases import COMPILED, Compiling, worth_compiling
from autotest._engine.known.entries import Entry
from autotest._engine.outcome import Outcome
from autotest._engine.recovery.faults import ENDLESS, OVERRAN
from autotest._engine.runner import TestRun
from autotest._engine.search.budgeted import BudgetedRunner, OutOfBudget
from autotest._engine.search.minimise import HUGE, Minimiser
from autotest._engine.search.plans import Plan, default_plan
from autotest._engine.settings import Options
from autotest._engine.tokens import Token
from autotest._proxy.patches import patched_torch
from autotest._ranks.link import Level

REJECTIONS_PER_CASE = 20
_HISTORY = 500  # how many cases back a finding's cause may lie
_NO_LIMIT = 10**6  # as `n`, it leaves the number of cases to the plan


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
    runner = BudgetedRunner(test, body, function, options, invocation, is_global)
    target = runner.setup.target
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
    test.tally.devices = world.devices
    if not target.shards:
        test.tally.split_cases = None
    known = [each for each in test.known if each.applies(target.name, target.version())]
    with patched_torch():
        _Loop(runner, plan or default_plan(), context, known).run()
    if target.calls is not None and test.tally.models and not test.tally.calls:
        # `check_model` runs on torch, whichever framework the other tests are for.
        test.tally.target, test.tally.version = "dtensor", load_target("dtensor").version()


class _Loop:
    """One call of a decorated function: its cases, then compiling, then shrinking."""

    def __init__(self, runner: BudgetedRunner, plan: Plan, context: str, known: list[Entry]) -> None:
        self.runner, self.test, self.plan = runner, runner.test, plan
        self.invocation, self.context, self.known = runner.invocation, context, known
        self.history: deque[Recipe] = deque(maxlen=_HISTORY)
        # By identity and layout class: the first finding, its case, and the cases before.
        self.sightings: dict[Any, tuple[Finding, Recipe, list[Recipe]]] = {}
        # Where entries name causes, each later sighting is kept too, since it may have another.
        self.names_causes = any(each.cause for each in known)
        self.repeats: dict[Any, list[tuple[Finding, Recipe, list[Recipe]]]] = {}
        self.clean: list[tuple[Recipe, Outcome]] = []  # if there is a backend to compile some with
        self.choices: dict[str, Choice] = {}  # of the cases that have findings
        self.huge: set[int] = set()  # the attempts of the cases with huge tensors
        self.tables: dict[str, list[dict[str, Any]]] = {}  # of `check_model`, by the message of a finding
        self.overran: Recipe | None = None  # the case whose body ran out of time, as it would in shrinking

    def run(self) -> None:
        replay = self.test.replay
        if replay and replay.invocation == self.invocation:
            self._replay([Recipe(attempt, made) for attempt, made in replay.cases])
        elif self.runner.is_global:
            self._case(Recipe(0))
            if self.test.stopping.interrupted:
                self._stop("cases", "the body was stopped early")
        else:
            self._cases(self.test.settings.cases or self.runner.options.n)
            self._compile_some()
        error, self.test.helpers_off = self.runner.error, self.runner.is_global
        try:
            for finding, recipe, history in sorted(
                self.sightings.values(), key=lambda each: len(each[0].layout_class)
            ):
                repeats = self.repeats.get((finding.identity, finding.layout_class), [])
                for sighting in [(finding, recipe, history), *repeats]:
                    if not self._file(*sighting).known:
                        break
        finally:
            self.test.helpers_off = False
        self._note_what_is_lacking()
        if error is not None:
            raise error

    def _note_what_is_lacking(self) -> None:
        tally, stopping, settings = self.test.tally, self.test.stopping, self.test.settings
        tally.stopped = stopping.text(
            settings.timeout, "--timeout" if settings.exploring else "--autotest-timeout"
        )
        is_explained = any(finding.error_type == ENDLESS for finding in tally.findings)
        tally.is_unfinished = stopping.lacks_cases and not is_explained
        tally.never_compiled = {
            function: progress.asked
            for function, progress in self.test.compiling.items()
            if not progress.cases
        }

    def _replay(self, recipes: list[Recipe]) -> None:
        outcome = self.runner.run(recipes, described=())
        if outcome.compiled:
            self._count_compiled(outcome)
        self._count(Outcome("checked", is_split=outcome.is_split) if outcome.compiled else outcome)
        if self.test.stopping.interrupted:
            self._stop("cases", "the replay was stopped early")
        for finding in outcome.findings:
            finding = self._explained(finding, recipes) if outcome.elements <= HUGE else finding
            self._add(replace(finding, reproduces=True, earlier_cases=len(recipes) - 1), finding, recipes)

    def _explained(self, finding: Finding, recipes: list[Recipe]) -> Finding:
        """The finding with its cause, if a watched run of its cases shows it again."""
        if not self.runner.can_explain(finding) or self.test.stopping.ends_the_rest:
            return finding
        try:
            again = self.runner.run(recipes, focus=finding.op, described=(), watch=True).findings
        except OutOfBudget:
            return finding
        same = finding.identity, finding.step
        return next((each for each in again if (each.identity, each.step) == same), finding)

    def _cases(self, n: int) -> None:
        stopping, name = self.test.stopping, self.runner.function.__qualname__
        counted = rejected = 0
        outcome: Any = None
        while counted < n and rejected < REJECTIONS_PER_CASE * n and self.runner.error is None:
            if name in stopping.slow_bodies:  # each further case would take the whole timeout too
                stopping.by_slow_body.setdefault(name, self._so_far(counted, n))
                return
            if stopping.interrupted:
                break
            try:
                recipe = self.plan.send(outcome)
            except StopIteration:
                return
            if stopping.ends_cases:
                return self._stop("cases", self._so_far(counted, n))
            outcome = self._case(recipe)
            counted += outcome.counts
            rejected += outcome.status == "rejected"
        if stopping.interrupted:
            self._stop("cases", self._so_far(counted, n))
        elif counted >= n:
            stopping.finished.add(name)
        elif self.runner.error is None and not self.test.settings.exploring:
            where = f" of {self.context}" if self.context else ""
            stopping.by_rejections[name] = (
                f"stopped after {counted} of {n} cases{where}: {rejected} others were rejected"
            )

    def _so_far(self, counted: int, n: int) -> str:
        cases = f"{counted} of {n} cases" if n < _NO_LIMIT else _cases_text(counted)
        helper = f" of {self.context}, and ran none in later calls" if self.context else ""
        return f"stopped after {cases}{helper}"

    def _stop(self, kind: str, what: str) -> None:
        """Note that the budget has ended a kind of work. The first such note of a test stays."""
        self.test.stopping.by_budget.setdefault(kind, what)

    def _case(self, recipe: Recipe) -> Outcome:
        outcome = self.runner.run([recipe], counted=True, described=self.sightings)
        self._count(outcome if self.runner.is_global else self._with_few_tables(outcome))
        made = Recipe(recipe.attempt, outcome.choices[0])
        if outcome.elements > HUGE:
            self.huge.add(recipe.attempt)
        for finding in outcome.findings:
            self.choices |= outcome.options
            key = finding.identity, finding.layout_class
            if key not in self.sightings or (
                self._entry(self.sightings[key][0]) and not self._entry(finding)
            ):
                self.sightings[key] = finding, made, list(self.history)
            elif self.names_causes:
                self.repeats.setdefault(key, []).append((finding, made, list(self.history)))
            if finding.kind == "hang":
                self.test.hangs.add(finding.op)
        if any(finding.error_type == OVERRAN for finding in outcome.findings):
            self.test.stopping.slow_bodies.add(self.runner.function.__qualname__)
            self.overran = made
        if outcome.is_clean and self.runner.backend is not None and self._may_be_compiled(outcome):
            self.clean.append((made, outcome))
        if self.runner.error is not None:
            seed, token = self.test.settings.seed, self._token([made])
            _add_note(self.runner.error, f"autotest: seed {seed}; replay with --autotest-replay={token}")
        if outcome.faults:
            self.history.clear()  # new workers know nothing of earlier cases
        else:
            self.history.append(recipe)
        return outcome

    def _with_few_tables(self, outcome: Outcome) -> Outcome:
        """A table of `check_model` stays if it covers something else. A failed one waits for its finding."""
        for finding in outcome.findings:
            self._keep_tables(finding, outcome.models)
        covered = [_coverage(model) for model in self.test.tally.models if model["passed"]]
        new = [model for model in outcome.models if model["passed"] and _coverage(model) not in covered]
        return replace(outcome, models=new)

    def _keep_tables(self, finding: Finding, models: list[dict[str, Any]]) -> None:
        if finding.of_model:
            self.tables[finding.message] = [model for model in models if not model["passed"]]

    def _may_be_compiled(self, outcome: Outcome) -> bool:
        """Whether to keep a case for compiling.

        A very long test keeps its later ones only for new layouts.
        """
        if len(self.clean) < _HISTORY + self.test.settings.graph_cases:
            return True
        layouts = {tuple(each.input_layouts) for _, each in self.clean}
        return len(layouts) < self.test.settings.graph_cases and tuple(outcome.input_layouts) not in layouts

    def _count(self, outcome: Outcome) -> None:
        if not self.runner.options.check_values:  # a call with the right shape is not yet right
            self.test.tally.shapes_only += outcome.status == "checked"
            calls, outcome = outcome.calls, replace(outcome, calls={})
            add_calls(outcome.calls, calls, ("unsupported", "loud", "silent"))
        outcome.add_to(self.test.tally)

    def _compile_some(self) -> None:
        """Compile some of the cases that are right in eager mode. A helper spreads them over its calls."""
        if self.runner.backend is None or self.runner.error is not None:
            return
        progress, tally = self._progress(), self.test.tally
        tally.compiled.setdefault(backend_name(self.runner.backend), 0)
        if not self.clean:
            tally.not_compiled["no case was both checked and right in eager mode"] += 1
        stopping, wanted = self.test.stopping, self.test.settings.graph_cases
        cases = worth_compiling(self.clean, progress, only_new=self.invocation > 0)
        while progress.goes_on(wanted) and (recipe := next(cases, None)):
            if stopping.ends_the_rest:
                tally.not_compiled[stopping.why] += 1
                return self._stop("compiling", f"stopped compiling after {_cases_text(progress.cases)}")
            outcome = self.runner.run([recipe], described=self.sightings)
            self._count_compiled(outcome)
            if stopping.interrupted:
                self._stop("compiling", f"stopped compiling after {_cases_text(progress.cases)}")
            for finding in outcome.findings:
                self.sightings.setdefault((finding.identity, finding.layout_class), (finding, recipe, []))
                progress.failed |= not self._entry(finding)
            if self.runner.error is not None or stopping.interrupted:
                return

    def _progress(self) -> Compiling:
        asked = self.runner.options.check_graph is not None
        return self.test.compiling.setdefault(self.runner.function.__qualname__, Compiling(asked))

    def _count_compiled(self, outcome: Outcome) -> None:
        assert self.runner.backend is not None
        tally, compared = self.test.tally, outcome.compiled and outcome.status == "checked"
        compared &= not any(each.error_type == ENDLESS for each in outcome.findings)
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

    def _file(self, finding: Finding, recipe: Recipe, history: list[Recipe]) -> Finding:
        """Returns the filed finding that stands for this one."""
        can_rerun = not (finding.of_model and self.runner.is_global) and recipe is not self.overran
        if self.names_causes and can_rerun and not self._entry(finding) and recipe.attempt not in self.huge:
            finding = self._explained(finding, [recipe])
        smallest, recipes = finding, [recipe]
        if not self._entry(finding) and not self._twin(finding) and can_rerun:
            smallest, recipes = self._minimised(finding, recipe, history)
            if finding.cause and self._entry(smallest):  # shrinking has led to another fault
                smallest, recipes = finding, [recipe]
        return self._add(smallest, finding, recipes)

    def _minimised(
        self, finding: Finding, recipe: Recipe, history: list[Recipe]
    ) -> tuple[Finding, list[Recipe]]:
        minimiser = Minimiser(self.runner, finding, self.choices, self._entry, self._twin)
        spent, self.runner.shrinking_ended = self.test.spent.get(finding.identity, 0), False
        try:
            if recipe.attempt in self.huge:
                smallest, recipes = minimiser.minimise_huge(recipe, spent)
            else:
                smallest, recipes = minimiser.minimise(recipe, history, spent)
        except OutOfBudget:
            smallest, recipes = finding, [recipe]
        self.test.spent[finding.identity] = spent + minimiser.calls
        if smallest.reproduces:
            self._keep_tables(smallest, minimiser.models)
        if self.runner.shrinking_ended:
            self._stop("shrinking", "findings are not shrunk in full")
            if smallest.reproduces is False:  # it was not given the chance
                smallest = replace(smallest, reproduces=None)
        return smallest, recipes

    def _add(self, finding: Finding, sighted: Finding, recipes: list[Recipe]) -> Finding:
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
            self.test.tally.models += self.tables.pop(finding.message, [])
        if sighted.layout_class not in filed.seen_in:
            filed.seen_in.append(sighted.layout_class)
        return filed

    def _token(self, recipes: list[Recipe]) -> str:
        cases = [(recipe.attempt, recipe.fixed) for recipe in recipes]
        test, settings = self.test, self.test.settings
        graph = settings.graph if COMPILED in recipes[-1].fixed else None
        return Token(
            test.name,
            self.invocation,
            settings.seed,
            test.link.size,
            settings.target,
            cases,
            graph,
            world.mesh,
        ).encode()


def _coverage(model: dict[str, Any]) -> Any:
    left_out = {row["name"] for row in model["layers"] if row["status"] == "not compared"}
    return model["model"], model["mesh"], model["parameters"], left_out


def _cases_text(count: int) -> str:
    return f"{count} case{'s' * (count != 1)}"


def _gist(finding: Finding) -> str:
    """An error's message and place, without the sizes and layouts of its case."""
    text = finding.message.partition(f"{finding.error_type}:")[2]
    return re.sub(r"[\d\s,-]+", "", re.split(r"[\n(\[]", text)[0]) + text.rpartition("\n")[2]


def _add_note(error: BaseException, note: str) -> None:
    """`BaseException.add_note`, which Python 3.10 lacks; pytest shows notes there too."""
    error.__notes__ = [*getattr(error, "__notes__", []), note]
