"""Refuse a test whose body would never run, and so would pass without comparing anything."""

import inspect
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from autotest._program.tree import leaves_of_type
from autotest._proxy.running import UsageError
from autotest._proxy.tensor import DualTensor

_WHY = "a generator or coroutine would never run its body; make it a plain function"
_DEFERRED = (CoroutineType, AsyncGeneratorType, GeneratorType)


def check_function(function: Any, prefix: str) -> None:
    """For a function, a `functools.partial` or a callable object, when it is decorated."""
    tests = (inspect.iscoroutinefunction, inspect.isasyncgenfunction, inspect.isgeneratorfunction)
    if any(test(each) for test in tests for each in (function, type(function).__call__)):
        raise TypeError(f"{prefix}: {_WHY}")


def checked_result(result: Any, prefix: str) -> Any:
    """What the body returned, unless that is more of the body, as a wrapper around a coroutine gives."""
    found = leaves_of_type(_DEFERRED, result)
    unstarted = [each for each in found if not (isinstance(each, GeneratorType) and _yields_results(each))]
    for each in unstarted:
        if isinstance(each, CoroutineType):
            each.close()  # or Python warns that it was never awaited
    if unstarted:
        raise UsageError(f"{prefix}, which returned a call of {unstarted[0].__name__}: {_WHY}")
    return result


def _yields_results(generator: "GeneratorType[Any, Any, Any]") -> bool:
    """A generator expression, or a generator over the body's tensors, is used up as the body's results."""
    return (
        generator.__name__ == "<genexpr>"
        or inspect.getgeneratorstate(generator) != inspect.GEN_CREATED
        or bool(leaves_of_type(DualTensor, list(inspect.getgeneratorlocals(generator).values())))
    )
