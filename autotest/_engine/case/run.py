"""Run one case on all ranks together: draw, record, check fast, and judge if need be.

Nothing here knows of crashes, compilers or retries. `runner.py` wraps those around it.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import Any

from autotest._core.findings import BODY, Finding
from autotest._core.world import world
from autotest._draw.choices import Choice, Choices, Recipe
from autotest._engine.case.backward_account import BackwardFacts, account_for_backward
from autotest._engine.case.body import run_body
from autotest._engine.case.causes import WatchedCase
from autotest._engine.case.classify import classify
from autotest._engine.case.counting import Counts, count_clean, count_judged
from autotest._engine.case.gradient_paths import is_pass
from autotest._engine.case.references import count_references
from autotest._engine.case.settle import Ending, check_fast, cut_short, judge_on_rank_0
from autotest._engine.case.swallowed import rejected_calls
from autotest._engine.compile.cases import input_layouts
from autotest._engine.outcome import Outcome
from autotest._engine.settings import Options, Settings
from autotest._oracle.evidence.kinds import WrongRequiresGrad
from autotest._oracle.evidence.trace import Trace
from autotest._oracle.judge import Proven, Refusal, Verdict
from autotest._oracle.tensors.closeness import Strictness
from autotest._program.steps import Call, Place, Redistribution, Section, Step, needed_steps, step_name
from autotest._proxy.auto_backward import brief
from autotest._proxy.case import Case
from autotest._proxy.target.recorder import Limits, Recorder
from autotest._ranks.link import Level, Link
from autotest.placement import mesh_shape
from autotest.targets.protocol import Target


@dataclass(frozen=True)
class Setup:
    """What all cases of one decorated function share."""

    link: Link
    target: Target
    settings: Settings
    options: Options
    seed: str
    name: str  # of the function
    is_global: bool = False  # it is a @globaltest
    is_helper: bool = False  # a test has called it
    leaving: tuple[type[BaseException], ...] = ()  # exceptions that end a test without failing it
    compiles: bool = False  # some of its cases will go through a backend

    @cached_property
    def strictness(self) -> Strictness:
        given, exact = self.options, self.settings.one_machine and world.device == "cpu"
        return Strictness(
            given.rtol, given.atol, given.check_dtype, exact, given.pcc, given.check_values, given.floor
        )


@dataclass(frozen=True)
class Hooks:
    """What a caller adds to a case. The functions run on rank 0, and only if the case is judged."""

    revise: Callable[[Verdict], None] = lambda _: None  # may change the findings, or add some
    # Writes a finding's script, given the program and the steps that the finding depends on.
    describe: Callable[[Proven, list[Step], list[int]], None] = lambda *_: None
    is_incomplete: bool = False  # steps are left out, so the case cannot be clean
    focus: str | None = None  # the op for `Outcome.related`


def run_case(
    setup: Setup, body: Callable[[], Any], recipe: Recipe, limits: Limits, hooks: Hooks
) -> tuple[Outcome, Trace, BaseException | None]:
    """Returns the outcome, which all ranks share, this rank's trace, and any error that must end the test."""
    options, level = setup.options, Level.OUTER_CASE if setup.is_global else Level.CASE
    # 1. Every rank derives the same choices from the seed.
    recorder = Recorder(setup.link, setup.target, setup.strictness, limits)
    case = Case(recorder, Choices(setup.seed, recipe), setup.is_global or setup.is_helper)
    case.include_complex, case.check_errors = options.include_complex, options.check_errors
    case.reference = options.reference
    # 2. Each step runs on both sides, and is recorded.
    work_before = setup.target.work()
    ending, error = run_body(case, body, options, setup.seed, setup.leaving, setup.is_global)
    if hooks.is_incomplete and ending.how in ("done", "empty", "rejected"):
        ending.how = "stopped"
    # 3. Each rank checks its own shards, and one exchange settles a clean case.
    facts = _facts(setup, case, hooks.focus) | {"work": setup.target.work() - work_before}
    endings, facts, differs = check_fast(recorder, level, ending, facts)
    # 4. If any rank saw a difference, rank 0 judges each step.
    judged = {}
    if differs:
        watched = WatchedCase.gathered(recorder, level) if limits.watch else None
        as_data = partial(_as_data, recorder.trace, hooks, watched)
        judged = judge_on_rank_0(recorder, level, endings, as_data)
    outcome, error = _conclude(setup, case, facts, judged, endings, error)
    recorder.release()  # or its tensors, which point back to it, would wait for the garbage collector
    return outcome, recorder.trace, error


def _facts(setup: Setup, case: Case, focus: str | None) -> dict[str, Any]:
    """The fields of the outcome that need no verdict. Rank 0's count for all ranks."""
    trace, program = case.recorder.trace, case.recorder.trace.program
    calls = (at for at, step in enumerate(program) if not isinstance(step, Place) and at not in trace.skipped)
    focused = [at for at in calls if step_name(program[at]) == focus]
    return {
        "layouts": dict(case.layouts),
        "counts": vars(count_clean(trace)) if setup.link.rank == 0 else {},
        "references": count_references(trace),
        "choices": [case.choices.made],
        "options": case.choices.options,
        "steps": len(program),
        "is_split": any(map(_distributes, program)) or (bool(case.models) and world.size > 1),
        "elements": trace.elements(),
        "budget_used": setup.link.status.budget_used,
        "input_layouts": input_layouts(program) if setup.compiles else [],
        "models": case.models,
        "left_out": case.left_out,
        "notes": case.choices.notes,
        "repeats": case.recorder.repeats,
        "related": [needed_steps(program, focused) if focused else []],
    }


def _distributes(step: Step) -> bool:
    source = step.op.reference if isinstance(step, Call) else step
    if not isinstance(source, Place | Redistribution):
        return False
    axes = zip(source.layout.sbp, mesh_shape(source.layout.placement), strict=True)
    return any(size > 1 and each.kind != "broadcast" for each, size in axes)


def _as_data(trace: Trace, hooks: Hooks, watched: WatchedCase | None, verdict: Verdict) -> dict[str, Any]:
    """The verdict as it goes to the other ranks. Scripts are written now, while the evidence is at hand."""
    hooks.revise(verdict)
    program, needs = trace.program, list[list[int]]()
    for proven in verdict.findings:
        finding = proven.finding
        if finding.step is None or finding.step >= len(program) or finding.op == BODY:
            needs.append([])
            finding.no_script = "it happened outside any step, in the test's own code"
            continue
        needs.append(needed_steps(program, [finding.step]))
        _place_in_program(proven, program[: finding.step + 1])
        if finding.of_model:
            finding.no_script = "the test's own model and plan are the program"
            continue
        is_explained = watched is not None and hooks.focus in (None, finding.op)
        hooks.describe(
            watched.explain(proven, program) if watched and is_explained else proven, program, needs[-1]
        )
    return {
        "findings": [asdict(each.finding) for each in verdict.findings],
        "needs": needs,
        "refusals": [vars(each) for each in verdict.refusals],
        "unjudged": next(iter(verdict.unjudged.values()), ""),
        "compared": verdict.compared,
        "counts": vars(count_judged(trace, verdict)),
    }


def _place_in_program(proven: Proven, steps: list[Step]) -> None:
    """Note in which pass the finding is, and what ran on the target. `steps` end with the finding's own."""
    finding = proven.finding
    in_gradient = finding.kind == "gradient" and not isinstance(proven.evidence, WrongRequiresGrad)
    finding.in_backward, finding.of_model = in_gradient or is_pass(steps[-1]), isinstance(steps[-1], Section)
    blamed = steps if proven.blamed is None else [steps[proven.blamed]]
    ops = [step.op for step in blamed if isinstance(step, Call) and step.op.name == finding.op]
    finding.has_own_target = any(op.custom and op.target is not op.reference for op in ops)


def _conclude(
    setup: Setup,
    case: Case,
    facts: dict[str, Any],
    judged: dict[str, Any],
    endings: list[Ending],
    error: BaseException | None,
) -> tuple[Outcome, BaseException | None]:
    """`judged` is empty for a clean case. `error` is what the body raised on this rank."""
    counts = Counts(**judged.get("counts", facts.pop("counts")))
    refusals = [Refusal(**each) for each in judged.get("refusals", ())]
    declined = [each.reason for each in refusals if each.in_backward]
    facts["options"] = {name: Choice._make(each) for name, each in facts["options"].items()}
    facts["layouts"] = Counter(facts["layouts"])
    outcome = Outcome(
        "checked",
        [each.reason for each in refusals],
        findings=[Finding.from_json(each) for each in judged.get("findings", ())],
        calls=counts.calls,
        backward_calls=counts.backward_calls,
        needs=judged.get("needs", []),
        backward_declined=bool(declined),
        was_judged=bool(judged),
        cut_short=not case.recorder.limits.careful and cut_short(endings),
        **facts,
    )
    compared, declined_forward = bool(judged.get("compared")), len(refusals) - len(declined)
    if (fatal := classify(outcome, endings, error, setup.is_global, compared, declined_forward)) is None:
        not_run = next((each.message for each in endings if each.how == "done"), "")
        reasons = next(iter(declined), ""), judged.get("unjudged", ""), not_run
        backward = BackwardFacts(counts.gradient_compared, *reasons)
        account_for_backward(outcome, case.recorder.trace, setup.name, setup.options, backward)
        if endings[setup.link.rank].how == "done" and not setup.settings.exploring:
            outcome.caught = _caught(case)
    return outcome, fatal


def _caught(case: Case) -> dict[str, str]:
    """The op whose reference raised last, with that error, if the body caught it and went on."""
    if case.rejection is None:
        return {}
    calls = list(rejected_calls(case.recorder.trace).values())
    return {call.op.name: brief(case.rejection) for call in calls[-1:] if not is_pass(call)}
