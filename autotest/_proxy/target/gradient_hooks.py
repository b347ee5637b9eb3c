"""Watch a backward pass step by step, in a framework whose graph we cannot walk as `Edges` does torch's."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from autotest._program.edges import Edge, HandOver
from autotest._program.steps import Var
from autotest.targets.protocol import Target


class GradientHooks:
    """Each step gets copies of its inputs, whose gradients are what that step alone hands over."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._makers: dict[Var, int] = {}
        self._listeners: list[Callable[[int, Var, int, Any], None]] = []

    def note(self, step: int, var: Var, tensor: Any) -> None:
        """`step` has made or changed `tensor`."""
        self._makers[var] = step

    def hooked(self, step: int, var: Var, tensor: Any) -> Any:
        if not self._target.requires_grad(tensor):
            return tensor
        maker, listeners = self._makers[var], self._listeners

        def report(gradient: Any) -> None:
            for listener in listeners:
                listener(step, var, maker, gradient)

        copy = self._target.copy(tensor)
        self._target.on_gradient(copy, report)
        return copy

    @contextmanager
    def watching(
        self, steps: Iterable[int], enter: Callable[[int], None], hand_over: HandOver
    ) -> Iterator[None]:
        """As `Edges.watching`. The pass is taken to enter a step when that step gets a gradient."""
        watched = set(steps)

        def listen(step: int, var: Var, maker: int, gradient: Any) -> None:
            if step in watched:
                hand_over(Edge(step, var.number, maker), gradient)
            if maker in watched:
                enter(maker)

        self._listeners.append(listen)
        try:
            yield
        finally:
            self._listeners.remove(listen)
