"""What goes around `run_case`: the journal, recovery after a crash, a second try, and compiling."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from autotest._adapters import load_target
from autotest._core.findings import BODY, Finding, Tally
from autotest._draw.choices import Recipe
from autotest._engine.case.counting import count_findings
from autotest._engine.case.run import Hooks, Setup, run_case
from autotest._engine.compile.backends import Backend, NotCompiled, backend_name, chosen_backend, compiling
from autotest._engine.compile.bodies import CompiledCase
from autotest._engine.compile.cases import COMPILED, Compiling, run_stages
from autotest._engine.known.entries import Entry
from autotest._engine.outcome import Outcome
from autotest._engine.recovery.faults import (
    CaseFault,
    avoiding,
    cannot_run,
    fatal_to_reference,
    label_compiled,
)
from autotest._engine.recovery.journal import Journal
from autotest._engine.recovery.stopping import Stopping
from autotest._engine.settings import Options, Settings
from autotest._engine.tokens import Token
from autotest._oracle.evidence.trace import Trace
from autotest._oracle.judge import Proven, Verdict
from autotest._program.memory import reclaim
from autotest._program.steps import Excerpt, Step
from autotest._proxy.target.recorder import Limits
from autotest._ranks.link import Link
from autotest._ranks.status import PATIENCE
from autotest.targets.protocol import Target

_ASSERTED = "an error's type and message, as the target rejected the call by a device-side assert"


@dataclass
class TestRun:
    """What all cases of one test share, in one worker."""

    name: str  # the file's base name, and the test's name with its parameters
    settings: Settings
    link: Link
    journal: Journal
    # Fills in a finding's call and script, given the cases' programs, the target and the body.
    describe: Callable[[Proven, list[Excerpt], Target, Callable[..., Any]], None]
    leaving: tuple[type[BaseException], ...] = ()  # exceptions that end a test without failing it
    known: Sequence[Entry] = ()
    replay: Token | None = None
    tally: Tally = field(default_factory=Tally)
    hangs: set[str] = field(default_factory=set)
    spent: dict[Any, float] = field(default_factory=dict)  # calls on shrinking, by a finding's identity
    compiling: dict[str, Compiling] = field(default_factory=dict)  # by decorated function
    stopping: Stopping = field(default_factory=Stopping)
    invocations: int = 0
    elements: int = 0  # of the case that ran last
    helpers_off: bool = False  # while a @globaltest runs again for a finding of its own


@dataclass(frozen=True)
class _Request:
    """The arguments of one call of `Runner.run`, and where in it a case stands."""

    run_id: str
    faults: list[CaseFault]  # that this run has met before
    counted: bool
    focus: str | None
    described: Collection[Any] | None
    watch: bool
    earlier: list[Excerpt] = field(default_factory=list)  # the cases before this one
    stage: list[str] | None = None  # for a compiled run: the backend's name, and how it is used


@dataclass
class Runner:
    """Runs the cases of one decorated function. Each call of `run` is one *run*, which the journal keeps."""

    test: TestRun
    body: Callable[[], Any]
    function: Callable[..., Any]
    options: Options
    invocation: int  # 0 for a test; then the helpers that it calls, in order
    is_global: bool
    runs: int = 0
    error: BaseException | None = None  # what the last run's body raised, to end the test with

    @cached_property
    def backend(self) -> Backend | None:
        return None if self.is_global else chosen_backend(self.options.check_graph, self.test.settings.graph)

    @cached_property
    def setup(self) -> Setup:
        test, settings = self.test, self.test.settings
        # A command's bodies are its own, so they go by the name of the op or of the command.
        name = test.name if settings.exploring else self.function.__qualname__.rpartition("<locals>.")[2]
        target, compiles = load_target(self.options.target or settings.target), self.backend is not None
        seed = f"{settings.seed}/{test.name}/{self.invocation}"
        setup = Setup(test.link, target, settings, self.options, seed, name, self.is_global)
        return replace(setup, is_helper=self.invocation > 0, leaving=test.leaving, compiles=compiles)

    def can_explain(self, finding: Finding) -> bool:
        """Whether a watched run could name its cause. One that ends the workers leaves nothing to look at."""
        is_eager = not (finding.backend or finding.of_model) and finding.op != BODY
        return (
            self.setup.target.sharding_rules is not None
            and is_eager
            and finding.kind not in ("hang", "crash")
        )

    def run(
        self,
        recipes: Sequence[Recipe],
        *,
        counted: bool = False,
        focus: str | None = None,
        described: Collection[Any] | None = None,
        watch: bool = False,
    ) -> Outcome:
        """Run cases one after another, and give the outcome of the last.

        One that is not `counted` starts from cleared caches. Findings get scripts if `described` is given
        and lacks their identity and layout class. `focus` is the op to list the `related` steps of.
        With `watch`, that op's findings get their causes.
        """
        journal, status = self.test.journal, self.test.link.status
        run_id, self.runs, self.error = f"{self.invocation}.{self.runs}", self.runs + 1, None
        # The first run of a @globaltest is needed for the helpers that it calls.
        if not (counted and self.is_global) and (recalled := journal.recall(run_id)):
            return recalled
        reclaim(self.test.elements)
        request = _Request(run_id, journal.faults(run_id), counted, focus, described, watch)
        outer = status.position
        if not counted:
            self.setup.target.reset()
        outcome = self._from_faults_alone(request.faults, recipes) or self._in_a_row(request, recipes)
        outcome.faults, outcome.counted = [fault.kind for fault in request.faults], counted
        self.test.elements = outcome.elements
        if self.error is None:
            journal.record(run_id, outcome)
        status.restart_clock(self.test.settings.timeout * (1 if "run_id" in outer else PATIENCE))
        status.move(**outer)
        return outcome

    def _from_faults_alone(self, faults: list[CaseFault], recipes: Sequence[Recipe]) -> Outcome | None:
        """The outcome of a run that has killed its workers, if it cannot be repeated without that."""
        if not faults:
            return None
        outcome = Outcome("checked", choices=[each.fixed for each in recipes], related=[[] for _ in recipes])
        if self.test.settings.exploring and (fatal := fatal_to_reference(faults)):
            return replace(outcome, status="rejected", reasons=[fatal])
        if len(recipes) == 1 and not cannot_run(faults):
            return None
        if not (faults := [each for each in faults if not each.rejects]):
            return replace(outcome, status="unsupported", reasons=[_ASSERTED])
        outcome.findings, outcome.needs = [fault.finding() for fault in faults], [[] for _ in faults]
        outcome.calls, outcome.compiled = count_findings(outcome.findings, {}), any(f.stage for f in faults)
        return outcome

    def _in_a_row(self, request: _Request, recipes: Sequence[Recipe]) -> Outcome:
        outcomes: list[Outcome] = []
        for number, recipe in enumerate(recipes, 1):
            self.test.link.status.restart_clock(self.test.settings.timeout)
            self.test.link.status.move(run_id=request.run_id, phase="body")
            own = request if number == len(recipes) else replace(request, described=None)
            outcome, trace = self._eager(own, recipe)
            if COMPILED in recipe.fixed and self.backend is not None and outcome.is_clean:
                outcome = _after_eager(self._compiled(request, self.backend, trace), outcome)
            if len(recipes) == 1:
                return outcome
            kept = list(range(len(trace.program))) if recipe.only is None else recipe.only
            request = replace(request, earlier=[*request.earlier, (trace.program, kept)])
            outcomes.append(outcome)
        outcome.choices = [made for each in outcomes for made in each.choices]
        outcome.related = [steps for each in outcomes for steps in each.related]
        outcome.options = {name: choice for each in outcomes for name, choice in each.options.items()}
        return outcome

    def _eager(self, request: _Request, recipe: Recipe) -> tuple[Outcome, Trace]:
        """Ranks outside a placement first run ahead. If that cuts the case short, it runs again with care."""
        careful = bool(request.faults) or not request.counted or self.is_global
        timeout, hangs = self.test.settings.timeout, self.test.hangs
        limits = Limits(timeout, self.is_global, careful, recipe.only, hangs=hangs, watch=request.watch)
        outcome, trace = self._recovering(request, self.setup, self.body, recipe, limits)
        if outcome.cut_short and self.error is None:
            limits = replace(limits, careful=True)
            again, trace = self._recovering(request, self.setup, self.body, recipe, limits)
            outcome = _with_findings_of(outcome, again)
        return outcome, trace

    def _compiled(self, request: _Request, backend: Backend, eager: Trace) -> Outcome:
        status, target, timeout = self.test.link.status, self.setup.target, self.test.settings.timeout
        try:
            if not hasattr(target, "traceable_move"):
                raise NotCompiled(f"torch.compile cannot trace the tensors of the target {target.name}")
            case = CompiledCase(eager, backend)
        except NotCompiled as why:
            return Outcome("unsupported", [str(why)])
        # These bodies run a backward pass of their own.
        setup = replace(self.setup, options=replace(self.options, auto_backward=False, check_errors=False))
        limits = Limits(timeout, lockstep=True, hangs=self.test.hangs)

        def run(body: Callable[[], Any], how: str) -> Outcome:
            own = replace(request, earlier=[], focus=None, stage=[backend_name(backend), how])
            status.move(run_id=request.run_id, phase="body", stage=own.stage)
            with compiling(status, timeout):
                outcome = self._recovering(own, setup, body, Recipe(0), limits)[0]
            if outcome.backward_declined and outcome.status == "checked" and not outcome.findings:
                outcome.status = "unsupported"  # a compiled run counts only if all of it was compiled
            return outcome

        return run_stages(case, run, request.focus)

    def _recovering(
        self, request: _Request, setup: Setup, body: Callable[[], Any], recipe: Recipe, limits: Limits
    ) -> tuple[Outcome, Trace]:
        """Run a case without the steps that have killed its workers, and add the findings for those."""
        faults = [fault for fault in request.faults if fault.stage == request.stage]
        findings = [fault.finding() for fault in faults if not fault.rejects]

        def revise(verdict: Verdict) -> None:
            for proven in verdict.findings if request.stage else ():
                label_compiled(proven.finding, *request.stage or ())
            verdict.findings += map(Proven, findings)

        def describe(proven: Proven, program: list[Step], needs: list[int]) -> None:
            finding, described = proven.finding, request.described
            if described is not None and (finding.identity, finding.layout_class) not in described:
                kept = [at for at in recipe.only or needs if at <= needs[-1]]
                self.test.describe(proven, [*request.earlier, (program, kept)], setup.target, self.function)
                finding.picture = proven.picture() if proven.picture else None

        hooks = Hooks(revise, describe, bool(findings), request.focus)
        limits = avoiding(faults, limits) if faults else limits
        outcome, trace, error = run_case(setup, body, recipe, limits, hooks)
        outcome.left_out += [_ASSERTED] * (len(findings) < len(faults))
        self.error = self.error if error is None else error
        return outcome, trace


def _with_findings_of(first: Outcome, again: Outcome) -> Outcome:
    """What only the first run of a case showed must not get lost."""
    seen = {each.identity for each in again.findings}
    for finding, needs in zip(first.findings, first.needs, strict=True):
        if finding.identity not in seen:
            again.findings.append(finding)
            again.needs.append(needs)
            again.status = "checked"
            count_findings([finding], again.calls)
    return again


def _after_eager(compiled: Outcome, eager: Outcome) -> Outcome:
    """The compiled run's verdict, with the choices and steps by which its case is shrunk."""
    return replace(
        eager,
        status=compiled.status,
        reasons=compiled.reasons,
        findings=compiled.findings,
        needs=[[] for _ in compiled.findings],
        calls=count_findings(compiled.findings, {}),
        compiled=True,
        budget_used=max(compiled.budget_used, eager.budget_used),
    )
