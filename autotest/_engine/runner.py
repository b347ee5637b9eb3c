"""Run a body once, on all ranks together, and say what came of it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from autotest._adapters import load_target
from autotest._draw.choices import Choices, Recipe
from autotest._engine.backends import Backend, NotCompiled, backend_name, chosen_backend, compiling
from autotest._engine.backward_account import BackwardFacts, account_for_backward
from autotest._engine.body import run_body
from autotest._engine.classify import classify
from autotest._engine.compiled_case import CompiledCase
from autotest._engine.compiling import COMPILED, Compiling, input_layouts, run_stages
from autotest._engine.counting import Counts, count_clean, count_findings, count_judged
from autotest._engine.faults import avoid, cannot_run, fatal_to_reference, fault_finding, label_compiled
from autotest._engine.gradient_paths import is_pass
from autotest._engine.journal import Journal, Outcome
from autotest._engine.known import Entry
from autotest._engine.references import count_references
from autotest._engine.settings import Options, Settings
from autotest._engine.settle import BODY, cut_short, settle
from autotest._engine.stopping import Stopping
from autotest._engine.swallowed import rejected_calls
from autotest._engine.tokens import Token
from autotest._findings import OF_A_MODEL, Finding, Tally
from autotest._oracle.closeness import Strictness
from autotest._oracle.judge import Refusal, Verdict
from autotest._oracle.trace import Trace
from autotest._program.memory import reclaim
from autotest._program.steps import WHOLE_MODEL, Call, Step, needed_steps, step_name
from autotest._proxy.auto_backward import brief
from autotest._proxy.case import Case
from autotest._proxy.recorder import Limits, Recorder
from autotest._ranks.link import Level, Link
from autotest._world import world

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
    compiling: dict[str, Compiling] = field(default_factory=dict)  # by decorated function
    stopping: Stopping = field(default_factory=Stopping)
    invocations: int = 0
    elements: int = 0  # of the case that ran last
    helpers_off: bool = False  # while a @globaltest runs again for a finding of its own


@dataclass
class Runner:
    test: TestRun
    body: Callable[[], Any]
    function: Callable[..., Any]
    options: Options
    invocation: int  # 0 for a test; then the helpers that it calls, in order
    is_global: bool
    runs: int = 0
    error: BaseException | None = None  # what the last run's body raised, to end the test with

    @property
    def seed(self) -> str:
        return f"{self.test.settings.seed}/{self.test.name}/{self.invocation}"

    @property
    def target_name(self) -> str:
        return self.options.target or self.test.settings.target

    @property
    def _function_name(self) -> str:
        """A command's bodies are its own, so they go by the name of the op or of the command."""
        own = self.function.__qualname__.rpartition("<locals>.")[2]
        return self.test.name if self.test.settings.exploring else own

    @property
    def backend(self) -> Backend | None:
        return None if self.is_global else chosen_backend(self.options.check_graph, self.test.settings.graph)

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
        journal, status = self.test.journal, self.test.link.status
        run_id, self.runs, self.error = f"{self.invocation}.{self.runs}", self.runs + 1, None
        # The first run of a @globaltest is needed for the helpers that it calls.
        if not (counted and self.is_global) and (recalled := journal.recall(run_id)):
            return recalled
        reclaim(self.test.elements)
        faults, outer = journal.faults(run_id), status.position
        if not counted:
            load_target(self.target_name).reset()
        earlier: list[Excerpt] = []
        choices: list[dict[str, int]] = []
        related: list[list[int]] = []
        outcome = Outcome("checked")
        for number, recipe in enumerate(recipes):
            status.restart_clock(self.test.settings.timeout)
            status.move(run_id=run_id, phase="body")
            if self.test.settings.exploring and (fatal := fatal_to_reference(faults)):
                outcome = Outcome("rejected", [fatal])
                choices, related = [each.fixed for each in recipes], [[] for _ in recipes]
                break
            if faults and (len(recipes) > 1 or cannot_run(faults)):
                outcome = Outcome("checked", findings=[fault_finding(fault) for fault in faults])
                choices, related = [each.fixed for each in recipes], [[] for _ in recipes]
                outcome.needs, outcome.calls = [[] for _ in faults], count_findings(outcome.findings, {})
                outcome.compiled = any("stage" in fault for fault in faults)
                break
            last = number == len(recipes) - 1
            run = partial(
                self._run_case, self.body, recipe, faults, earlier, focus, described if last else None
            )
            outcome, trace = run(careful=bool(faults) or not counted or self.is_global)
            if outcome.cut_short and self.error is None:
                again, trace = run()
                outcome = _with_findings_of(outcome, again)
            if COMPILED in recipe.fixed and self.backend is not None and outcome.is_clean:
                again = self._run_compiled(self.backend, trace, faults, focus, described)
                outcome = _after_eager(again, outcome)
            program = trace.program
            earlier.append((program, list(range(len(program))) if recipe.only is None else recipe.only))
            choices += outcome.choices
            related += outcome.related
        outcome.choices, outcome.related, self.test.elements = choices, related, outcome.elements
        outcome.faults, outcome.counted = [fault["kind"] for fault in faults], counted
        if self.error is None:
            journal.record(run_id, outcome)
        status.restart_clock(self.test.settings.timeout * (1 if "run_id" in outer else 10))
        status.move(**outer)
        return outcome

    def _run_compiled(
        self,
        backend: Backend,
        eager: Trace,
        faults: list[dict[str, Any]],
        focus: str | None,
        described: Collection[Any] | None,
    ) -> Outcome:
        status, target = self.test.link.status, load_target(self.target_name)
        try:
            if not hasattr(target, "traceable_move"):
                raise NotCompiled(f"torch.compile cannot trace the tensors of the target {target.name}")
            case = CompiledCase(eager, backend)
        except NotCompiled as why:
            return Outcome("unsupported", [str(why)])

        def run(body: Callable[[], Any], how: str) -> Outcome:
            stage = [backend_name(backend), how]
            status.move(run_id=status.position["run_id"], phase="body", stage=stage)
            with compiling(status, self.test.settings.timeout):
                return self._run_case(body, Recipe(0), faults, [], None, described, stage)[0]

        return run_stages(case, run, focus)

    def _run_case(
        self,
        body: Callable[[], Any],
        recipe: Recipe,
        faults: list[dict[str, Any]],
        earlier: list[Excerpt],
        focus: str | None,
        described: Collection[Any] | None,
        stage: list[str] | None = None,
        careful: bool = True,
    ) -> tuple[Outcome, Trace]:
        """A `stage` has the backend's name and how it is used, for a body that compiles a program."""
        settings, options, link = self.test.settings, self.options, self.test.link
        faults = [fault for fault in faults if fault.get("stage") == stage]
        if stage:  # such a body has a backward pass of its own
            options = replace(options, auto_backward=False, check_errors=False)
        exact_replicas = settings.one_machine and world.device == "cpu"
        strictness = Strictness(
            options.rtol,
            options.atol,
            options.check_dtype,
            exact_replicas,
            options.pcc,
            options.check_values,
            options.floor,
        )
        limits = Limits(
            settings.timeout, self.is_global or bool(stage), careful, recipe.only, hangs=self.test.hangs
        )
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
        ending, error = run_body(case, body, options, self.seed, self.test.leaving, self.is_global)
        program = recorder.trace.program

        def annotate(verdict: Verdict) -> dict[str, Any]:
            for finding, _ in verdict.findings if stage else ():
                label_compiled(finding, *stage or ())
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
            "counts": vars(count_clean(recorder.trace)) if link.rank == 0 else {},
            "references": count_references(recorder.trace),
            "choices": [choices.made],
            "options": choices.options,
            "steps": len(program),
            "elements": recorder.trace.elements(),
            "budget_used": link.status.budget_used,
            "input_layouts": [] if self.backend is None else input_layouts(program),
            "work": recorder.target.work() - work_before,
            "models": case.models,
            "left_out": case.left_out,
            "notes": choices.notes,
            "repeats": recorder.repeats,
            "related": [needed_steps(program, focused) if focused else []],
        }
        level = Level.OUTER_CASE if self.is_global else Level.CASE
        endings, facts, judged = settle(recorder, level, ending, facts, annotate)
        counts = Counts(**facts.pop("counts"))
        outcome = Outcome(
            "checked", **facts, was_judged=bool(judged), cut_short=not careful and cut_short(endings)
        )
        refusals = [Refusal(**each) for each in judged["refusals"]] if judged else []
        if judged:
            outcome.findings = [Finding.from_json(each) for each in judged["findings"]]
            outcome.needs, outcome.reasons = judged["needs"], [each.reason for each in refusals]
            counts = Counts(**judged["counts"])
        outcome.calls, outcome.backward_calls = counts.calls, counts.backward_calls
        # A compiled run counts only if all of it was compiled, and so has no backward pass apart.
        declined = [] if stage else [each.reason for each in refusals if each.in_backward]
        outcome.backward_declined = bool(declined)
        fatal = classify(
            outcome,
            endings,
            error,
            is_global=self.is_global,
            calls_compared=bool(judged and judged["compared"]),
            declined_forward=len(refusals) - len(declined),
        )
        if fatal is None and not stage:
            not_run = next((each.message for each in endings if each.how == "done"), "")
            unjudged = judged["unjudged"] if judged else ""
            backward = BackwardFacts(counts.gradient_compared, next(iter(declined), ""), unjudged, not_run)
            account_for_backward(outcome, recorder.trace, self._function_name, options, backward)
            outcome.caught = _caught(case) if ending.how == "done" and not settings.exploring else {}
        self.error = self.error if fatal is None else fatal
        return outcome, recorder.trace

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
            _place_in_program(finding, witness, program)
            if finding.step is None or finding.step >= len(program) or finding.op == BODY:
                needs.append([])
                finding.no_script = "it happened outside any step, in the test's own code"
                continue
            needs.append(needed_steps(program, [finding.step]))
            if isinstance(step := program[finding.step], Call) and step.op.reference is WHOLE_MODEL.reference:
                finding.no_script = OF_A_MODEL
            elif described is not None and (finding.identity, finding.layout_class) not in described:
                kept = [at for at in recipe.only or needs[-1] if at <= needs[-1][-1]]
                self.test.describe(
                    finding, witness, [*earlier, (program, kept)], recorder.target, self.function
                )
                if "blamed" in witness and finding.step in verdict.pictures:
                    finding.picture = verdict.pictures[finding.step]()
        return {
            "findings": [asdict(finding) for finding, _ in verdict.findings],
            "needs": needs,
            "refusals": [vars(each) for each in verdict.refusals],
            "unjudged": next(iter(verdict.unjudged.values()), ""),
            "compared": verdict.compared,
            "counts": vars(count_judged(recorder.trace, verdict)),
        }


def _place_in_program(finding: Finding, witness: dict[str, Any], program: list[Step]) -> None:
    """Note in which pass the finding is, and whether its op's name says what ran on the target."""
    if finding.step is None or finding.step >= len(program) or finding.op == BODY:
        return
    in_gradient = finding.kind == "gradient" and not witness.get("requires_grad")
    finding.in_backward = in_gradient or is_pass(program[finding.step])
    blamed = [program[witness["blamed"]]] if "blamed" in witness else program[: finding.step + 1]
    ops = [step.op for step in blamed if isinstance(step, Call) and step.op.name == finding.op]
    finding.has_own_target = any(op.custom and op.target is not op.reference for op in ops)


def _caught(case: Case) -> dict[str, str]:
    """For a body that went on after an error of the reference: the op that raised last, with that error."""
    if case.rejection is None:
        return {}
    calls = list(rejected_calls(case.recorder.trace).values())
    return {call.op.name: brief(case.rejection) for call in calls[-1:] if not is_pass(call)}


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
