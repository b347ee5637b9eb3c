"""The lines of a script for a call whose arguments it has to reach afterwards, or that share their parts."""

from dataclasses import replace

from autotest._core.objects.iterators import Replay
from autotest._core.objects.nests import LOOK_INSIDE, Copier, Survey
from autotest._core.objects.parts import BY_POSITION, fill, is_frozen
from autotest._core.objects.tree import Box
from autotest._oracle.tensors.results import RESULT, SCALAR
from autotest._program.invocation import REMOVED
from autotest._program.steps import Call
from autotest._report.scripts.source import Name, Source, Unscriptable

_DEEPEST = 400  # characters of a path; Python's parser takes only so many nested brackets


def leads_into_arguments(key: str) -> bool:
    return key.startswith((f"{RESULT} ", f"{SCALAR} "))


def reach(path: str, result: str = "result") -> str:
    """The expression for what a step's path leads to."""
    if BY_POSITION in path or ".keys()[" in path:
        raise Unscriptable("it is in an entry of a dict whose key cannot be written down")
    if path.startswith((REMOVED, " self", " dual_objects")):
        raise Unscriptable("it is in the state of an object, or in a container that the call let go of")
    return path[1:] if path.startswith(" ") else result + path


def returns_iterators(step: Call) -> bool:
    result = step.result.content if type(step.result) is Box else step.result
    return any(isinstance(node, Replay) for node in Survey({"": result}, closures=False).found.values())


def by_name(source: Source, step: Call) -> tuple[list[str], Call]:
    """Lines that put the arguments into `args` and `kwargs`, and the step with those for its own."""
    if step.code.ids:
        raise Unscriptable("an argument has the id of a tensor for a key")
    copier: Copier = Copier(lambda node: copier.start(node.content) if type(node) is Box else LOOK_INSIDE)
    roots = copier({"args": list(step.args), "kwargs": step.kwargs})
    roots |= {f"{var.key}.__dict__": copier(attributes) for var, attributes in step.code.attributes.items()}
    survey = Survey(roots, closures=False)
    if any(len(path) > _DEEPEST for path in survey.found):
        raise Unscriptable("an argument is nested too deeply to be written down")
    aliases = _cut_aliases(survey)
    lines = [f"{name} = {source.value(roots.pop(name))}" for name in ("args", "kwargs")]
    lines += [f"{name}.update({source.value(root)})" for name, root in roots.items()]
    args = tuple(Name(f"args[{at}]") for at in range(len(step.args)))
    kwargs = {name: Name(f"kwargs[{name!r}]") for name in step.kwargs}
    return [*lines, *aliases], replace(step, args=args, kwargs=kwargs)


def _cut_aliases(survey: Survey) -> list[str]:
    """Put None where a container occurs again, and return the assignments that bring it back."""
    lines = []
    for key, parts in survey.parts.items():
        path = survey.paths[key]
        again = [
            id(part) in survey.repeated and survey.paths[id(part)] != path + at for at, part in parts.items()
        ]
        if not any(again):
            continue
        if is_frozen(node := survey.found[path]) or any(BY_POSITION in path + at for at in parts):
            raise Unscriptable("the arguments share a container in a way that cannot be written down")
        cuts = iter(again)
        fill(node, node, lambda each, cuts=cuts: None if next(cuts) else each, keys=False)  # type: ignore[misc]
        lines += [
            f"{path}{at} = {survey.paths[id(part)]}"
            for (at, part), is_cut in zip(parts.items(), again, strict=True)
            if is_cut
        ]
    return lines
