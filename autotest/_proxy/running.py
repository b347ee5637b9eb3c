"""Which case is running. Inside one side's call none is, so that code sees plain torch."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from autotest._proxy.case import Case

_stack: "list[Case | None]" = []
NO_CONTEXT = nullcontext()


class UsageError(ValueError):
    """A mistake in the test itself. Unlike an error of the reference, it never means "draw again"."""


class Stop(BaseException):
    """Ends the body early, with nothing wrong in the body."""


def running_case() -> "Case | None":
    return _stack[-1] if _stack else None


def within_one_side() -> bool:
    return bool(_stack) and _stack[-1] is None


def required_case(what: str) -> "Case":
    if (case := running_case()) is None:
        raise UsageError(f"{what} works only in the body of an @autotest or @globaltest function")
    return case


@contextmanager
def outside_any_case() -> Iterator[None]:
    """For code that is plain throughout. A dual tensor that it has in a closure acts as its reference."""
    within, _stack[:] = _stack[:], []
    try:
        yield
    finally:
        _stack[:] = within


class running:
    """A context. It is entered several times in each step, for which `contextmanager` is too slow."""

    def __init__(self, case: "Case | None") -> None:
        self._case = case

    def __enter__(self) -> None:
        _stack.append(self._case)

    def __exit__(self, *_: object) -> None:
        _stack.pop()
