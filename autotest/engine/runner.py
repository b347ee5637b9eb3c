"""Run a body once, on all ranks together, and say what came of it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from autotest.draw.choices import Choices, Recipe
from autotest.engine.body import run_body
from autotest.engine.classify import classify
from autotest.engine.counting import count_clean, count_findings, count_judged
from autotest.engine.faults import avoid, cannot_run, fatal_to_reference, fault_finding
from autotest.engine.journal import Journal, Outcome
from autotest.engine.known import Entry
from autotest.engine.references import count_references
from autotest.engine.settings import Options, Settings
from autotest.engine.settle import BODY, settle
from autotest.engine.tokens import Token
from autotest.findings import Finding, Tally
from autotest.oracle.closeness import Strictness
from autotest.oracle.judge import Verdict
from autotest.program.steps import Call, Step, needed_steps, step_name
from autotest.proxy.case import Case
from autotest.proxy.recorder import Limits, Recorder
from autotest.ranks.link import Level, Link
from autotest.targets import load_target
from autotest.world import world

Excerpt = tuple[list[Step], list[int]]  # a program, and the steps of it that matter


@dataclass
class TestRun:
    """What all cases of one test share, in one worker."""

    name: str  # the file's base name, and the test's name with its parameters
    settings: Settings
    link: Link
    journal: Journal
    # Fills in a finding's call and script, given its witness, the cases' programs, the target and the body.
    describe: Callable[..., None]
    leaving: tuple[type[BaseException], ...] = ()  # exceptions that end a test without failing it
    known: Sequence[Entry] = ()
    replay: Token | None = None
    tally: Tally = field(default_factory=Tally)
    hangs: set[str] = field(default_factory=set)
    spent: dict[Any, float] = field(default_factory=dict)  # calls on shrinking, by a finding's identity
    invocations: int = 0
    helpers_off: bool = False  # while a @globaltest runs again for a finding of its own


@dataclass
class Runner:
    test: TestRun
    body: Callable[[], Any]
    function: Callable[..., Any]
    options: Options
    invocation: int  # 0 for a test; then the helpers that it calls, in order
    is_global: bool
    units: int = 0
    error: BaseException | None = None  # what the last unit's body raised, to end the test with

    @property
    def seed(self) -> str:
        return f"{self.test.settings.seed}/{self.test.name}/{self.invocation}"

    @property
    def target_name(self) -> str:
        return self.options.target or self.test.settings.target

    def run(
        self,
        recipes: Sequence[Recipe],
        *,
        counted: bool = False,
        focus: str | None = None,
        described: Collection[Any] | None = None,
    ) -> Outcome:
        """Run cases one after another, and give the outcome of the last.

        One that is not `counted` starts from cleared caches. Findings get scripts if `described` is given
        and lacks their identity and layout class. `focus` is the op to list the `related` steps of.
        """
        journal, beacon = self.test.journal, self.test.link.beacon
        unit, self.units, self.error = f"{self.invocation}.{self.units}", self.units + 1, None
        # The first run of a @globaltest is needed for the helpers that it calls.
        if not (counted and self.is_global) and (recalled := journal.recall(unit)):
            return recalled
        faults, outer = journal.faults(unit), beacon.position
        if not counted:
            load_target(self.target_name).reset()
        earlier: list[Excerpt] = []
        choices: list[dict[str, int]] = []
        related: list[list[int]] = []
        outcome = Outcome("checked")
        for number, recipe in enumerate(recipes):
            beacon.restart_clock(self.test.settings.timeout)
            beacon.move(unit=unit, phase="body")
            if self.test.settings.exploring and (fatal := fatal_to_reference(faults)):
                outcome = Outcome("rejected", [fatal])
                choices, related = [each.fixed for each in recipes], [[] for _ in recipes]
                break
            if faults and (len(recipes) > 1 or cannot_run(faults)):
                outcome = Outcome("checked", findings=[fault_finding(fault) for fault in faults])
                choices, related = [each.fixed for each in recipes], [[] for _ in recipes]
                outcome.needs, outcome.calls = [[] for _ in faults], count_findings(outcome.findings, {})
                break
            last = number == len(recipes) - 1
            outcome, program = self._run_case(recipe, faults, earlier, focus, described if last else None)
            earlier.append((program, list(range(len(program))) if recipe.only is None else recipe.only))
            choices += outcome.choices
            related += outcome.related
        outcome.choices, outcome.related = choices, related
        outcome.faults, outcome.counted = [fault["kind"] for fault in faults], counted
        if self.error is None:
            journal.record(unit, outcome)
        beacon.restart_clock(self.test.settings.timeout * (1 if "unit" in outer else 10))
        beacon.move(**outer)
        return outcome

    def _run_case(
        self,
        recipe: Recipe,
        faults: list[dict[str, Any]],
        earlier: list[Excerpt],
        focus: str | None,
        described: Collection[Any] | None,
    ) -> tuple[Outcome, list[Step]]:
        settings, options, link = self.test.settings, self.options, self.test.link
        exact_replicas = settings.one_machine and world.device == "cpu"
        strictness = Strictness(options.rtol, options.atol, options.check_dtype, exact_replicas)
        limits = Limits(settings.timeout, self.is_global, recipe.only, hangs=self.test.hangs)
        avoid(faults, limits)
        recorder = Recorder(link, load_target(self.target_name), strictness, limits)
        choices = Choices(self.seed, recipe)
        case = Case(
            recorder,
            choices,
            explicit=self.is_global or self.invocation > 0,
            include_complex=options.include_complex,
        )
        case.check_errors, case.reference = options.check_errors, options.reference
        work_before = recorder.target.work()
        ending, error = run_body(case, self.body, options, self.seed, self.test.leaving, self.is_global)
        program = recorder.trace.program

        def annotate(verdict: Verdict) -> dict[str, Any]:
            verdict.findings += [(fault_finding(fault), {}) for fault in faults]
            return self._annotate(verdict, recorder, recipe, earlier, described)

        if faults and ending.how in ("done", "empty", "rejected"):
            ending.how = "stopped"
        calls = [
            at
            for at, step in enumerate(program)
            if isinstance(step, Call) and at not in recorder.trace.skipped
        ]
        focused = [at for at in calls if step_name(program[at]) == focus]
        facts = {
            "layouts": dict(case.layouts),
            "calls": count_clean(recorder.trace) if link.rank == 0 else {},
            "references": count_references(recorder.trace),
            "choices": [choices.made],
            "options": choices.options,
            "steps": len(program),
            "work": recorder.target.work() - work_before,
            "notes": choices.notes,
            "repeats": recorder.repeats,
            "related": [needed_steps(program, focused) if focused else []],
        }
        level = Level.OUTER_CASE if self.is_global else Level.CASE
        endings, facts, judged = settle(recorder, level, ending, facts, annotate)
        outcome = Outcome("checked", **facts)
        if judged:
            outcome.findings = [Finding.from_json(each) for each in judged["findings"]]
            outcome.needs, outcome.reasons = judged["needs"], judged["unsupported"]
            outcome.calls = judged["calls"]
            outcome.forward_compared = bool(judged["compared"]) and all(
                " in backward: " in each for each in outcome.reasons
            )
        compared = bool(judged and judged["compared"])
        fatal = classify(outcome, endings, error, options, is_global=self.is_global, calls_compared=compared)
        self.error = self.error if fatal is None else fatal
        return outcome, program

    def _annotate(
        self,
        verdict: Verdict,
        recorder: Recorder,
        recipe: Recipe,
        earlier: list[Excerpt],
        described: Collection[Any] | None,
    ) -> dict[str, Any]:
        """On rank 0, which alone has the evidence: the verdict as data, with scripts and pictures."""
        program, needs = recorder.trace.program, list[list[int]]()
        for finding, witness in verdict.findings:
            if finding.step is None or finding.step >= len(program) or finding.op == BODY:
                needs.append([])
                finding.no_script = "it happened outside any step, in the test's own code"
                continue
            needs.append(needed_steps(program, [finding.step]))
            if described is not None and (finding.identity, finding.layout_class) not in described:
                kept = [at for at in recipe.only or needs[-1] if at <= needs[-1][-1]]
                self.test.describe(
                    finding, witness, [*earlier, (program, kept)], recorder.target, self.function
                )
                if "blamed" in witness and finding.step in verdict.pictures:
                    finding.picture = verdict.pictures[finding.step]()
        return {
            "findings": [asdict(finding) for finding, _ in verdict.findings],
            "needs": needs,
            "unsupported": verdict.unsupported,
            "compared": verdict.compared,
            "calls": count_judged(recorder.trace, verdict),
        }
