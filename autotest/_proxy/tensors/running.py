"""Which case is running. Inside one side's call none is, so that code sees plain torch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch

from autotest._program.steps import Op
from autotest._proxy.tensors.values import Value


class Dispatcher(Protocol):
    """What dual tensors and objects need of the running case, which is built on top of them; see `Case`."""

    def value_of(self, tensor: torch.Tensor) -> Value: ...
    def laid_out(self, tensor: torch.Tensor) -> Value: ...
    def peek(self, tensor: torch.Tensor) -> Value: ...
    def handle(self, value: Value) -> torch.Tensor: ...
    def to_global(self, tensor: Any, placement: Any, sbp: Any) -> Any: ...
    def call(self, op: Op, args: Any, kwargs: dict[str, Any]) -> Any: ...
    def call_torch(self, function: Callable[..., Any], args: Any, kwargs: Any, name: str | None) -> Any: ...


_stack: list[Dispatcher | None] = []


class UsageError(ValueError):
    """A mistake in the test itself. Unlike an error of the reference, it never means "draw again"."""


class InternalError(UsageError):
    """A bug in autotest itself. It ends the test as a mistake in the test does, and is never a finding."""


class Stop(BaseException):
    """Ends the body early, with nothing wrong in the body."""


def dispatcher() -> Dispatcher | None:
    return _stack[-1] if _stack else None


def within_one_side() -> bool:
    return bool(_stack) and _stack[-1] is None


def required_dispatcher(what: str) -> Dispatcher:
    if (case := dispatcher()) is None:
        raise UsageError(f"{what} works only in the body of an @autotest or @globaltest function")
    return case


@contextmanager
def outside_any_case() -> Iterator[None]:
    """A context for code that is plain throughout. A dual tensor in its closure acts as its reference."""
    within, _stack[:] = _stack[:], []
    try:
        yield
    finally:
        _stack[:] = within


class running:
    """A context in which this case runs, or with None, the code of one side.

    It is entered several times in each step, for which `contextmanager` is too slow.
    """

    def __init__(self, case: Dispatcher | None) -> None:
        self._case = case

    def __enter__(self) -> None:
        _stack.append(self._case)

    def __exit__(self, *_: object) -> None:
        _stack.pop()
