"""From a recorded program to a graph, and from the graph to a Python function that dynamo can trace."""

import operator
from collections.abc import Callable, Collection
from typing import Any

import torch

from autotest._core.objects.modules import ModuleState, WithModules, with_tensors
from autotest._core.objects.tree import leaves
from autotest._engine.compile.backends import NotCompiled
from autotest._oracle.evidence.trace import Trace
from autotest._oracle.rules import rule_for
from autotest._program.graph import Graph
from autotest._program.replay import is_inexact
from autotest._program.steps import Call, Method, Place, Redistribution, Step, Var, needed_steps, variables


def first_backward(trace: Trace) -> int | None:
    passes = (
        at
        for at, step in enumerate(trace.program)
        if isinstance(step, Call) and step.gradients is not None and at not in trace.skipped
    )
    return next(passes, None)


def roots_and_seeds(backward: Call) -> tuple[Any, Any]:
    """The first two arguments of `torch.autograd.backward` or `torch.autograd.grad`, by their meaning."""
    given = backward.kwargs
    return backward.args[0], given.get("grad_tensors", given.get("grad_outputs"))


def graph_of(trace: Trace) -> Graph:
    """The calls up to the first backward pass. What they hand each other is no output, so it can be fused."""
    program, end = trace.program, first_backward(trace)
    making = [
        at
        for at, step in enumerate(program[:end])
        if isinstance(step, Call) and step.writes and at not in trace.skipped and not step.must_raise
    ]
    if not making:
        raise NotCompiled("no call made or changed a tensor")
    steps = [step for at in needed_steps(program, making) if isinstance(step := program[at], Call)]
    places = {step.var: step for step in program if isinstance(step, Place)}
    _check(steps)
    unused: dict[Var, None] = {}
    for step in steps:
        unused = {var: None for var in unused if var not in step.reads}
        unused |= dict.fromkeys(var for var in variables(step.outcome) if var not in places)
    backward = None if end is None else program[end]
    roots = variables(roots_and_seeds(backward)[0]) if isinstance(backward, Call) else []
    given = variables(roots_and_seeds(backward)) if isinstance(backward, Call) else []
    inputs = [var for var in places if var in roots or any(var in (*s.reads, *s.changed) for s in steps)]
    dtypes = {var: places[var].value.dtype for var in inputs}
    by_key = {key: tensor.dtype for at in making for key, tensor in trace.expected[at].items()}
    dtypes |= {var: by_key[var.key] for step in steps for var in step.writes if var.key in by_key}
    if any(var not in dtypes for step in steps for var in step.reads):
        raise NotCompiled("a call uses a tensor that neither the body nor an earlier call made")
    rules = [(step, rule_for(step.op.name)) for step in steps]
    is_open = [s for s, rule in rules if s.draw is not None or s.op.compare or rule.compare or rule.nearest]
    copied = [var for var in inputs if places[var].hidden_leaf and any(var in step.changed for step in steps)]
    # Without a backward pass all outputs are detached, or the backend would compile one all the same.
    left_over = _left_over(program[:end], steps, unused) if roots else []
    return Graph(
        steps,
        inputs,
        copied=copied,
        outputs=list(dict.fromkeys([*roots, *(var for var in given if var not in places), *unused, *copied])),
        roots=roots,
        unused=[var for var in left_over if var not in given and is_inexact(dtypes.get(var, torch.bool))],
        exposed=list(dict.fromkeys(var for step in is_open for var in variables(step.outcome))),
        uninitialised=[var for step, rule in rules if rule.uninitialised for var in variables(step.result)],
        dtypes=dtypes,
        open_gradients=any(
            step.differentiable and (step.draw is not None or step.op.compare or rule.gradient or rule.phased)
            for step, rule in rules
        ),
    )


def _left_over(program: list[Step], steps: list[Call], outputs: Collection[Var]) -> list[Var]:
    """The outputs that may require a gradient and that the body does nothing with before backward.

    A compiled backward pass gets no gradient for them, and must cope. One that is only read out, as by
    `item`, is an output just because that call cannot be in the graph, so it does not count. Nor does
    one that was changed in place, which may be a view that was made only to write through it.
    """
    in_graph = set(map(id, steps))
    read_out = {var for step in program if id(step) not in in_graph for var in step.reads}
    differentiable = {var for step in steps if step.differentiable for var in variables(step.outcome)}
    written = {var for step in steps for var in step.changed}
    return [var for var in outputs if var in differentiable and var not in read_out | written]


def _check(steps: list[Call]) -> None:
    if len({step.placement for step in steps}) > 1:
        raise NotCompiled("its calls are on several placements")
    for step in steps:
        if not step.op.repeatable or step.code.left_gradients or step.code.given_gradients:
            raise NotCompiled(f"{step.op.name} keeps state or gradients of its own")
        if step.undefined:
            raise NotCompiled(f"{step.op.name} leaves some elements undefined")


def target_side(step: Call, target: Any) -> Callable[..., Any]:
    reference = step.op.reference
    if reference is operator.setitem:  # which dynamo cannot trace
        return Method("__setitem__")
    return (
        target.traceable_move(reference.layout) if isinstance(reference, Redistribution) else step.op.target
    )


def traceable(graph: Graph, target: Any, *given: Any) -> Callable[[], list[Any]]:
    """The target's side of the graph on these inputs, as straight-line code with nothing of ours in it."""
    tensors = dict(zip(graph.inputs, given, strict=True))
    names: dict[str, Any] = {"torch": torch}

    def named(thing: Any) -> str:
        names[name := f"given{len(names)}"] = thing
        return name

    def written(node: Any) -> str:
        if isinstance(node, Var):
            return node.key
        if isinstance(node, ModuleState):
            if not all(var in tensors for var in node.values()):
                raise NotCompiled("a module's parameter is the result of a call")
            return named(
                with_tensors(node.modules["target"], {key: tensors[var] for key, var in node.items()})
            )
        if not variables(node):
            return named(node)
        if isinstance(node, slice):
            return f"slice{written((node.start, node.stop, node.step))}"
        if type(node) is dict:
            return "{" + ", ".join(f"{named(key)}: {written(value)}" for key, value in node.items()) + "}"
        if not isinstance(node, list | tuple):
            raise NotCompiled(f"a call takes tensors inside a {type(node).__name__}")
        items = "".join(f"{written(item)}, " for item in node)
        if hasattr(node, "_fields"):
            return f"{named(type(node))}({items})"
        return f"[{items}]" if isinstance(node, list) else f"({items})"

    def call(step: Call) -> str:
        function, args = target_side(step, target), [written(argument) for argument in step.args]
        function = function.function if isinstance(function, WithModules) else function
        head = f"{args.pop(0)}.{function.name}" if isinstance(function, Method) else named(function)
        options = [f"**{{{key!r}: {written(value)}}}" for key, value in step.kwargs.items()]
        return f"{head}({', '.join([*args, *options])})"

    inputs = [f"{var.key} = {named(tensor)}" for var, tensor in tensors.items()]
    lines = [*inputs, *graph_lines(graph, call, "")]
    exec("\n    ".join(["def graph():", *lines]), names)
    return names["graph"]


def graph_lines(graph: Graph, call: Callable[[Call], str], device: str) -> list[str]:
    """The graph's body, for the compiler and for scripts. `device` is an expression, for autocast."""
    lines = [f"{var.key} = {var.key}.clone()" for var in graph.copied]
    for step in graph.steps:
        line = f"result = {call(step)}"
        contexts = [] if step.modes.grad else ["torch.no_grad()"]
        if step.modes.autocast:
            contexts.append(f"torch.autocast({device or repr(step.placement.type)}, {step.modes.autocast})")
        lines += [f"with {', '.join(contexts)}:", f"    {line}"] if contexts else [line]
        for path, var in leaves(step.result):
            if isinstance(var, Var):
                zeroed = ".zero_()" if var in graph.uninitialised else ""
                lines.append(f"{var.key} = result{path}{zeroed}")
        exposed = [var for var in variables(step.outcome) if var in graph.exposed]
        lines += [f"made_{var.key} = {var.key}.detach().clone()" for var in exposed]
    outputs = [f"{var.key}.detach()" if graph.is_detached(var) else var.key for var in graph.outputs]
    return [*lines, f"return [{', '.join([*outputs, *(f'made_{var.key}' for var in graph.exposed)])}]"]
