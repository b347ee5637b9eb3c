"""Refuse a test whose body would never run, and so would pass without comparing anything."""

import inspect
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from autotest._core.objects.nests import Survey
from autotest._proxy.calls.objects import DualObject
from autotest._proxy.tensors.running import UsageError
from autotest._proxy.tensors.tensor import DualTensor

_WHY = "it is not a plain function, and a generator or coroutine would never run its body"
_DEFERRED = (CoroutineType, AsyncGeneratorType, GeneratorType)


def check_function(function: Any, prefix: str) -> None:
    """Refuse the common mistakes on decoration. Any other fails only its own test, when that runs."""
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise TypeError(f"{prefix}: {_WHY}")


def checked_result(result: Any, prefix: str) -> Any:
    """What the body returned, unless that is more of the body, as a wrapper around a coroutine gives."""
    found = _within(_DEFERRED, result)
    unstarted = [call for call in found if not (isinstance(call, GeneratorType) and _yields_results(call))]
    for call in unstarted:
        if isinstance(call, CoroutineType):
            call.close()  # or Python warns that it was never awaited
    if unstarted:
        raise UsageError(f"{prefix}, which returned a call of {unstarted[0].__name__}: {_WHY}")
    return result


def _within(kinds: Any, node: Any) -> list[Any]:
    if node is None or isinstance(node, DualTensor):
        return [node] if isinstance(node, kinds) else []
    return [leaf for leaf in Survey({"": node}, closures=False).leaves.values() if isinstance(leaf, kinds)]


def _yields_results(generator: "GeneratorType[Any, Any, Any]") -> bool:
    """A generator expression, or a generator over the body's tensors, is used up as the body's results."""
    return (
        generator.__name__ == "<genexpr>"
        or inspect.getgeneratorstate(generator) != inspect.GEN_CREATED
        or bool(_within((DualTensor, DualObject), inspect.getgeneratorlocals(generator)))
    )
