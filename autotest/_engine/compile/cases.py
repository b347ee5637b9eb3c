"""Which cases are compiled, and how a compiled case comes to its verdict."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from autotest._core.findings import SILENT_KINDS, Finding
from autotest._draw.choices import Recipe
from autotest._engine.compile.bodies import CompiledCase
from autotest._engine.outcome import Outcome
from autotest._engine.recovery.faults import ENDLESS, INTERRUPTED
from autotest._program.graph import GRAPH
from autotest._program.steps import Place, Step

COMPILED = "compiled"  # among a recipe's choices: after its eager run, the case goes through the backend
_HOPELESS = 6  # tries, after which a function with no compiled case is given up
WHOLE, ALONE = "as a whole", "one op at a time"
DETACHED = "as a whole, with its unused results detached"

Run = Callable[[Callable[[], Any], str], Outcome]  # takes a body, and one of the three stages above


@dataclass
class Compiling:
    """How far one decorated function has come."""

    asked: bool  # by its own `check_graph`, so that it cannot pass without
    layouts: Counter[tuple[str, ...]] = field(default_factory=Counter)  # tries, by the inputs' layouts
    classes: set[tuple[str, ...]] = field(default_factory=set)  # the layout classes of those tries
    cases: int = 0
    failed: bool = False  # further cases would take long, only to show the same

    def goes_on(self, wanted: int) -> bool:
        hopeless = not self.cases and self.layouts.total() >= max(_HOPELESS, wanted)
        return self.cases < wanted and not self.failed and not hopeless


def input_layouts(program: Sequence[Step]) -> list[str]:
    """The mesh and the sbp of each tensor that entered a case, by which cases are chosen for compiling."""
    return [
        f"{list(step.layout.sbp)} on {step.layout.placement.ranks}"
        for step in program
        if isinstance(step, Place) and not step.is_gradient
    ]


def worth_compiling(
    clean: Sequence[tuple[Recipe, Outcome]], progress: Compiling, only_new: bool
) -> Iterator[Recipe]:
    """No layouts come a second time before all have come once. Notes each case in `progress`.

    Among equals, the first is the one with a new kind of shard, such as an uneven one, and then the one with
    the most inputs in layouts that they have not had.
    """
    waiting = [
        (tuple(outcome.input_layouts), tuple(sorted(outcome.layouts)), recipe) for recipe, outcome in clean
    ]
    while waiting:
        kinds = {kind for each in progress.classes for kind in each}
        had = {pair for each in progress.layouts for pair in enumerate(each)}
        ranking = [
            (
                progress.layouts[layouts],
                kinds.issuperset(classes),
                -len(set(enumerate(layouts)) - had),
                classes in progress.classes,
            )
            for layouts, classes, _ in waiting
        ]
        layouts, classes, recipe = waiting.pop(ranking.index(min(ranking)))
        if only_new and progress.layouts[layouts] and classes in progress.classes:
            continue
        progress.layouts[layouts] += 1
        progress.classes.add(classes)
        yield Recipe(recipe.attempt, {**recipe.fixed, COMPILED: 1})


def run_stages(case: CompiledCase, run: Run, focus: str | None) -> Outcome:
    """The whole program first. If that raises, it runs again with its unused results detached.

    An error that they cause would otherwise hide whatever else is wrong with the backward pass.
    """
    whole = run(case.as_a_whole, WHOLE)
    errors = [finding for finding in whole.findings if finding.kind == "error"]
    if not (errors and case.graph.unused):
        return _narrowed(case, whole, run, focus)
    names, case = ", ".join(var.key for var in case.graph.unused), case.detaching_unused()
    detached = run(case.as_a_whole, DETACHED)
    if _out_of_budget(detached):
        return replace(whole, findings=[*whole.findings, *detached.findings])
    symptoms, rest = set(map(_symptom, detached.findings)), _narrowed(case, detached, run, focus)
    note = f"\nit goes away if the results that backward does not start from are detached: {names}"
    own = [
        replace(error, message=error.message + note) for error in errors if _symptom(error) not in symptoms
    ]
    return replace(whole, findings=[*own, *rest.findings] or whole.findings)


def _narrowed(case: CompiledCase, whole: Outcome, run: Run, focus: str | None) -> Outcome:
    """Compile the ops one by one, if need be, to name the one at fault or to let a rule decide."""
    graph = case.graph
    undecided = graph.is_random or (whole.was_judged and (graph.exposed or graph.open_gradients))
    if focus == GRAPH or _out_of_budget(whole) or not (whole.findings or (undecided and whole.is_clean)):
        return whole
    alone = run(lambda: case.step_by_step(focus), ALONE)
    if _out_of_budget(alone):
        return replace(whole, findings=[*whole.findings, *alone.findings])
    # Cutting the program up can cause errors of its own, which say nothing about the whole.
    sought = {_symptom(finding) for finding in whole.findings} or {None}
    if found := [finding for finding in alone.findings if _symptom(finding) in sought]:
        return replace(alone, findings=found)
    if not whole.findings:
        errors = [
            f"{finding.op} needs to be compiled alone, which ends in: {finding.kind}"
            for finding in alone.findings
        ]
        return Outcome("unsupported", errors) if errors else alone
    ops = ", ".join(dict.fromkeys(step.op.name for step in graph.steps))
    note = f"\nno op shows it when compiled alone; the graph has {ops}"
    return replace(
        whole, findings=[replace(finding, message=finding.message + note) for finding in whole.findings]
    )


def _out_of_budget(outcome: Outcome) -> bool:
    return any(finding.error_type in (INTERRUPTED, ENDLESS) for finding in outcome.findings)


def _symptom(finding: Finding) -> tuple[str, str] | None:
    return None if finding.kind in SILENT_KINDS else (finding.kind, finding.error_type)
