"""Run a body once, on all ranks together, and say what came of it."""

import os
import traceback
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from autotest.draw.choices import Choices, Recipe, drawing_from
from autotest.draw.seeds import seed_everything
from autotest.engine.journal import Journal, Outcome
from autotest.engine.known import Entry
from autotest.engine.settings import Options, Settings
from autotest.engine.settle import BODY, Ending, constants_differ, settle
from autotest.engine.tokens import Token
from autotest.findings import Finding, Input, Tally, layout_class
from autotest.oracle.closeness import Strictness
from autotest.oracle.judge import Verdict
from autotest.program.steps import Call, Step, needed_steps, step_name
from autotest.proxy.case import Case
from autotest.proxy.patches import patched_torch
from autotest.proxy.recorder import Limits, Recorder, error_text
from autotest.proxy.running import Stop, UsageError, running
from autotest.proxy.sampling import seed_generators
from autotest.ranks.link import Level, Link, OutOfStep
from autotest.targets import load_target
from autotest.world import world

_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_CONSTANTS_DIFFER = (
    "a plain tensor or module that entered the case is not the same on all ranks; if it is random and made "
    "on import, call torch.manual_seed first"
)
_MOST_FAULTS = 20  # in one unit; then it ends at its first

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
            if faults and (len(recipes) > 1 or _cannot_run(faults)):
                outcome = Outcome("checked", findings=[_finding(fault) for fault in faults])
                choices, related = [each.fixed for each in recipes], [[] for _ in recipes]
                outcome.needs = [[] for _ in faults]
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
        _avoid(faults, limits)
        recorder = Recorder(link, load_target(self.target_name), strictness, limits)
        choices = Choices(self.seed, recipe)
        case = Case(
            recorder,
            choices,
            explicit=self.is_global or self.invocation > 0,
            include_complex=options.include_complex,
        )
        case.check_errors = options.check_errors
        ending, error = self._run_body(case)
        program = recorder.trace.program

        def annotate(verdict: Verdict) -> dict[str, Any]:
            verdict.findings += [(_finding(fault), {}) for fault in faults]
            needs = []
            for finding, witness in verdict.findings:
                placed = finding.step is not None and finding.step < len(program) and finding.op != BODY
                needs.append(
                    needed_steps(program, [finding.step]) if placed and finding.step is not None else []
                )
                if not placed:
                    finding.no_script = "it happened outside any step, in the test's own code"
                elif described is not None and (finding.identity, finding.layout_class) not in described:
                    kept = [at for at in recipe.only or needs[-1] if at <= needs[-1][-1]]
                    self.test.describe(
                        finding, witness, [*earlier, (program, kept)], recorder.target, self.function
                    )
            findings = [asdict(finding) for finding, _ in verdict.findings]
            return {
                "findings": findings,
                "needs": needs,
                "unsupported": verdict.unsupported,
                "compared": verdict.compared,
            }

        if faults and ending.how in ("done", "empty", "rejected"):
            ending.how = "stopped"
        calls = [
            at
            for at, step in enumerate(program)
            if isinstance(step, Call) and at not in recorder.trace.skipped
        ]
        focused = [at for at in calls if step_name(program[at]) == focus]
        inputs = recorder.trace.seen.inputs
        facts = {
            "layouts": dict(case.layouts),
            "ran": sorted(
                {
                    (step_name(program[at]), layout_class({k for each in inputs[at] for k in each.classes}))
                    for at in calls
                }
            ),
            "choices": [choices.made],
            "options": choices.options,
            "steps": len(program),
            "repeats": recorder.repeats,
            "related": [needed_steps(program, focused) if focused else []],
        }
        level = Level.OUTER_CASE if self.is_global else Level.CASE
        endings, facts, judged = settle(recorder, level, ending, facts, annotate)
        outcome = Outcome("checked", **facts)
        if judged:
            outcome.findings = [Finding.from_json(each) for each in judged["findings"]]
            outcome.needs, outcome.reasons = judged["needs"], judged["unsupported"]
            outcome.forward_compared = bool(judged["compared"]) and all(
                " in backward: " in each for each in outcome.reasons
            )
        self._classify(outcome, endings, error, bool(judged and judged["compared"]))
        return outcome, program

    def _run_body(self, case: Case) -> tuple[Ending, BaseException | None]:
        recorder = case.recorder
        seed = seed_everything(f"{self.seed}/{case.choices.pick('constants.seed', 2**20)}")
        seed_generators([], seed)
        try:
            with (
                drawing_from(case.choices),
                running(case),
                patched_torch(),
                torch.set_grad_enabled(torch.is_grad_enabled()),
            ):
                note = case.finish(self.body(), self.options.auto_backward)
            return Ending("done" if case.compared else "empty", note or ""), None
        except Stop:
            return Ending("stopped"), None
        except OutOfStep as error:
            return Ending("blocked" if error.level == Level.COLLECTIVE else "aborted", str(error)), None
        except self.test.leaving as error:
            return Ending("left"), error
        except BaseException as error:
            cause = type(error).__name__
            if error is case.rejection:
                return Ending("rejected", error_text(error), cause, len(recorder.trace.program) - 1), error
            if case.outsider_at == len(recorder.trace.program) and not self.is_global:
                # It has just looked at a tensor that this rank does not hold, which means nothing.
                return Ending("stopped", error_text(error)), None
            theirs = [
                each
                for each in traceback.extract_tb(error.__traceback__)
                if not each.filename.startswith(_PACKAGE)
            ]
            frames = "".join(traceback.format_list(theirs[-4:]))
            text = f"{cause}: {str(error)[:2000]}\n{frames[-3000:]}".rstrip()
            recorder.link.beacon.update(raised=text)
            return Ending("raised", text, cause), error
        finally:
            recorder.link.step = None
            case.close()

    def _classify(
        self, outcome: Outcome, endings: list[Ending], error: BaseException | None, calls_compared: bool
    ) -> None:
        ways = {each.how for each in endings}
        first_line = next((each.message.partition("\n")[0][:200] for each in endings if each.message), "")
        if (
            "left" in ways
            or ways == {"raised"}
            or ways == {"raised", "rejected"}
            or (ways == {"rejected"} and self.is_global)
        ):
            outcome.status = "checked" if outcome.findings else "empty"
            self.error = error or OutOfStep(Level.CASE, "another rank left the test")
        elif constants_differ(endings):
            outcome.status, self.error = "empty", UsageError(_CONSTANTS_DIFFER)
        elif outcome.findings and ways != {"rejected"}:
            outcome.status = "checked"
        elif ways == {"rejected"}:
            outcome.status, outcome.reasons = "rejected", [f"the reference raised {first_line}"]
        elif self.is_global and ways - {"done", "empty"}:
            why = next(iter(outcome.reasons), "a rank outside its placement has no such tensor")
            outcome.status = "unsupported"
            self.error = UsageError(
                f"the body ended early, as it read the target's side of a tensor that has none: {why}"
            )
        elif outcome.reasons:
            outcome.status = "checked" if self.is_global and calls_compared else "unsupported"
            outcome.refusals = (
                len(outcome.reasons) - (outcome.status == "unsupported") if self.is_global else 0
            )
        elif ways == {"empty"}:
            outcome.status = "empty" if self.is_global else "rejected"
            outcome.reasons = (
                [] if self.is_global else ["the body made no dual call and returned no dual tensor"]
            )
        elif ways != {"done"}:
            outcome.status = "rejected"
            outcome.reasons = [f"a rank outside the placement could not use the target's side: {first_line}"]
        elif first_line:
            outcome.status = "rejected" if self.options.auto_backward is True else "checked"
            outcome.reasons = [f"backward did not run: {first_line}"]


def _finding(fault: dict[str, Any]) -> Finding:
    """The finding for a hang or a crash, from what its worker had published."""
    finding = Finding(fault["kind"], BODY, fault["ranks"], fault["message"], step=fault.get("step"))
    if fault["phase"] != "body":
        finding.op, finding.inputs = fault["op"], [Input(**each) for each in fault["inputs"]]
    return finding


def _cannot_run(faults: list[dict[str, Any]]) -> bool:
    """The body failed before its first step, or twice in one place."""
    places = [(fault.get("step"), fault.get("helper"), fault["phase"]) for fault in faults]
    return (None, None, "body") in places or len(set(places)) < len(places)


def _avoid(faults: list[dict[str, Any]], limits: Limits) -> None:
    """Run around the steps that killed a worker, to judge the others and to record the program."""
    limits.skip = {fault["step"] for fault in faults if fault["phase"] != "body"}
    stops = [
        fault.get("step") for fault in faults if fault["phase"] != "target" or len(faults) > _MOST_FAULTS
    ]
    limits.last = min((step for step in stops if step is not None), default=None)
    limits.last_helper = min((fault["helper"] for fault in faults if fault.get("helper")), default=None)
