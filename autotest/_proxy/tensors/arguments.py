"""Replace the generators among a call's arguments by their values."""

import inspect
import typing
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from autotest._core.objects.tree import leaves_of_type
from autotest._draw.generators import NOTHING, Generator, resolve
from autotest._proxy.tensors.running import UsageError


@lru_cache(maxsize=256)
def _parameters(function: Callable[..., Any]) -> tuple[list[str], dict[str, Any]]:
    """The names that positional arguments go to, and each parameter's annotation, as far as known."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # torch's builtins have no signature
        return [], {}
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    try:
        return names, typing.get_type_hints(function.__init__ if isinstance(function, type) else function)  # type: ignore[misc]
    except (NameError, TypeError):  # an annotation names something that only type checkers import
        return names, {each.name: each.annotation for each in parameters}


def resolved(
    function: Callable[..., Any], args: Any, kwargs: dict[str, Any], nested: bool = True
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """An untyped generator takes its parameter's annotation, and `nothing()` leaves the argument out.

    Unless `nested`, containers stay the objects that they are, with any generators inside.
    """
    given = (*args, *kwargs.values())
    if not (
        leaves_of_type(Generator, given) if nested else any(isinstance(each, Generator) for each in given)
    ):
        return tuple(args), dict(kwargs)
    names, hints = _parameters(function) if isinstance(function, typing.Hashable) else ([], {})

    def value(each: Any, hint: Any) -> Any:
        return resolve(each, hint) if nested or isinstance(each, Generator) else each

    positional = [
        value(each, hints.get(names[at]) if at < len(names) else None) for at, each in enumerate(args)
    ]
    named = {name: value(each, hints.get(name)) for name, each in kwargs.items()}
    gap = next((at for at, each in enumerate(positional) if each is NOTHING), len(positional))
    for at, each in list(enumerate(positional))[gap:]:
        if each is not NOTHING:
            if at >= len(names):
                raise UsageError(f"argument {gap} is nothing(), so pass argument {at} ({each!r}) by keyword")
            named[names[at]] = each
    return tuple(positional[:gap]), {name: each for name, each in named.items() if each is not NOTHING}
