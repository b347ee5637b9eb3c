"""Which cases are compiled, and how a compiled case comes to its verdict."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from autotest._draw.choices import Recipe
from autotest._engine.compiled_case import CompiledCase
from autotest._engine.journal import Outcome
from autotest._findings import SILENT_KINDS, Finding, layout_class
from autotest._program.graph import GRAPH
from autotest._program.steps import Place, Step

COMPILED = "compiled"  # among a recipe's choices: after its eager run, the case goes through the backend
MOST_CASES = 3  # of one decorated function
_MOST_TRIES = 6
WHOLE, ALONE = "as a whole", "one op at a time"


@dataclass
class Compiling:
    """How far one decorated function has come."""

    asked: bool  # by its own `check_graph`, so that it cannot pass without
    tried: list[str] = field(default_factory=list)  # layout classes
    cases: int = 0
    failed: bool = False  # further cases would take long, only to show the same


def input_layouts(program: Sequence[Step]) -> list[str]:
    """The mesh and the sbp of each tensor that entered a case, by which cases are chosen for compiling."""
    return [
        f"{list(step.layout.sbp)} on {step.layout.placement.ranks}"
        for step in program
        if isinstance(step, Place) and not step.is_gradient
    ]


def worth_compiling(
    clean: Sequence[tuple[Recipe, Outcome]], tried: list[str], only_new: bool
) -> Iterator[Recipe]:
    """The cases whose layouts have not been `tried` come first. Adds to that list."""
    waiting = [(layout_class(set(outcome.layouts)), recipe) for recipe, outcome in clean]
    while waiting and len(tried) < _MOST_TRIES:
        keys = {key for each in tried for key in each.split("+")}
        layout, recipe = min(
            waiting, key=lambda each: (keys.issuperset(each[0].split("+")), each[0] in tried)
        )
        if only_new and layout in tried:
            return
        waiting.remove((layout, recipe))
        tried.append(layout)
        yield Recipe(recipe.attempt, {**recipe.fixed, COMPILED: 1})


def run_stages(
    case: CompiledCase, run: Callable[[Callable[[], Any], str], Outcome], focus: str | None
) -> Outcome:
    """The whole program; then its ops one by one, to name the one at fault or to let a rule decide."""
    graph, whole = case.graph, run(case.as_a_whole, WHOLE)
    undecided = graph.is_random or (whole.doubted and (graph.exposed or graph.open_gradients))
    if focus == GRAPH or not (whole.findings or (undecided and whole.is_clean)):
        return whole
    alone = run(lambda: case.step_by_step(focus), ALONE)
    # Cutting the program up can cause errors of its own, which say nothing about the whole.
    sought = {_symptom(each) for each in whole.findings} or {None}
    if found := [each for each in alone.findings if _symptom(each) in sought]:
        return replace(alone, findings=found)
    if not whole.findings:
        errors = [
            f"{each.op} needs to be compiled alone, which ends in: {each.kind}" for each in alone.findings
        ]
        return Outcome("unsupported", errors) if errors else alone
    ops = ", ".join(dict.fromkeys(step.op.name for step in graph.steps))
    note = f"\nno op shows it when compiled alone; the graph has {ops}"
    return replace(whole, findings=[replace(each, message=each.message + note) for each in whole.findings])


def _symptom(finding: Finding) -> tuple[str, str] | None:
    return None if finding.kind in SILENT_KINDS else (finding.kind, finding.cause)
