"""What a compiled program may do that no single step may: round in other places, or not at all."""

import random
from collections.abc import Callable, Hashable, Mapping, Sequence

from autotest._oracle.tensors.assembly import Whole
from autotest._oracle.tensors.difference import Difference, Run, attempt
from autotest._program.edges import Key
from autotest._program.graph import Graph
from autotest._program.steps import Call

_PATTERNS = 32


def graph_among(steps: Sequence[Call]) -> Graph | None:
    return next((step.op.reference for step in steps if isinstance(step.op.reference, Graph)), None)


def explain_by_graph(
    graph: Graph,
    run: Run,
    inputs: Mapping[Hashable, Whole],
    diffs: dict[Key, Difference],
    rule_out_rounding: Callable[[], None],
) -> None:
    """Clear what the eager run gave too, what rounding explains, and what float32 intermediates do."""
    for key, diff in diffs.items():
        diff.accept(graph.eager.get(key))
    if any(diff.wrong.any() for diff in diffs.values()):
        rule_out_rounding()
    values = {key: whole.value for key, whole in inputs.items()}
    for unrounded in _patterns(len(graph.steps)) if graph.has_halves else ():
        if not any(diff.wrong.any() for diff in diffs.values()):
            break
        graph.unrounded = unrounded
        results = attempt(run, values)
        graph.unrounded = None
        for key, diff in diffs.items():
            diff.accept(results.get(key))


def _patterns(steps: int) -> list[frozenset[int]]:
    """Sets of steps whose results stay in float32: all, all but one, and a sample of the others."""
    everything, rng = frozenset(range(steps)), random.Random(0)
    drawn = (frozenset(at for at in everything if rng.random() < 0.6) for _ in range(4 * _PATTERNS))
    return list(dict.fromkeys([everything, *(everything - {at} for at in everything), *drawn]))[:_PATTERNS]
