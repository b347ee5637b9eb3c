"""The lines by which a script sends a call, or a whole graph, through a backend."""

import operator
import textwrap
from collections.abc import Callable
from dataclasses import replace

from autotest._core.objects.modules import WithModules, call_first
from autotest._core.world import world
from autotest._engine.compile.backends import find_backend
from autotest._engine.compile.graphs import graph_lines
from autotest._program.graph import Compiled, Graph
from autotest._program.steps import Call, Method
from autotest._report.scripts.source import Source, Unscriptable


def compiled_call(source: Source, step: Call, expression: Callable[[Call], str]) -> str | None:
    """`expression` writes a call as it is in eager mode. Returns None if the step is not compiled."""
    side = step.op.target.function if isinstance(step.op.target, WithModules) else step.op.target
    if not isinstance(side, Compiled):
        return None

    def plain(call: Call) -> str:
        is_assignment = call.op.reference is operator.setitem
        return source.call(Method("__setitem__"), call.args, {}) if is_assignment else expression(call)

    backend, reference = _backend(source, side), step.op.reference
    if isinstance(reference, Graph):
        _define(source, reference, plain)
        return f"compiled(sharded, graph, {backend})({', '.join(['sharded', *map(source.value, step.args)])})"
    if getattr(reference, "function", None) is call_first:
        arguments = source.arguments(step.args[1:], step.kwargs)
        return f"compiled(sharded, {source.value(step.args[0])}, {backend})({arguments})"
    eager = replace(step, op=replace(step.op, target=side.original))
    return f"compiled(sharded, lambda: {plain(eager)}, {backend})()"


def _backend(source: Source, side: Compiled) -> str:
    """A name that the user's code registers is unknown until that is imported."""
    function = find_backend(side.backend)
    is_torchs = isinstance(side.backend, str) and function.__module__.startswith("torch.")
    return repr(side.backend) if is_torchs else source.value(function)


def _define(source: Source, graph: Graph, plain: Callable[[Call], str]) -> None:
    if graph.is_random:
        raise Unscriptable("the graph has a random op, whose draws differ between the sides")
    if any(isinstance(step.op.reference, WithModules) for step in graph.steps):
        raise Unscriptable("the graph calls a module as a whole, which a script cannot build inside it")
    lines = graph_lines(graph, plain, repr(world.device))
    head = f"def graph({', '.join(['sharded', *(var.key for var in graph.inputs)])}):"
    source.definitions["graph"] = "\n".join([head, textwrap.indent("\n".join(lines), "    ")])
