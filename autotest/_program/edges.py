"""Watch a backward pass step by step, through hooks that change nothing.

A wrong `.grad` says little about which op went wrong. The gradient that each step hands to each of its
inputs does: the last step whose handover is wrong is the one at fault.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from autotest._program.steps import Var


@dataclass(frozen=True)
class Edge:
    """The gradient that one step hands back to one of its inputs in a backward pass."""

    step: int
    number: int  # of the tensor that gets it
    maker: int  # the step that made or last changed that tensor
    part: int = 0  # from 1, for each of the gradients that autograd hands over; 0 stands for their sum

    @property
    def receiver(self) -> Var:
        return Var(self.number)


# What a result is filed under: an edge, a key such as "x3", or a path; see `_oracle/tensors/results.py`.
Key = str | Edge
HandOver = Callable[[Edge, Any], Any]


class Edges:
    """Finds the edges in autograd's graph. `GradientHooks` does the same for tensors that are not torch's."""

    def __init__(self) -> None:
        self._roots: dict[int, list[Any]] = {}
        self._owners: dict[tuple[Any, int], tuple[int, Var]] = {}
        self._leaves: dict[int, tuple[int, Var]] = {}

    def note(self, step: int, var: Var, tensor: Any) -> None:
        """`step` has made or changed `tensor`."""
        if not isinstance(tensor, torch.Tensor) or not tensor.requires_grad:
            return
        try:
            node = tensor.grad_fn
        except RuntimeError:  # of a view whose base changed in a way that autograd cannot follow
            return
        if node is None:
            self._leaves[id(tensor)] = step, var
        elif self._owners.setdefault((node, tensor.output_nr), (step, var))[0] == step:
            self._roots.setdefault(step, []).append(node)

    @contextmanager
    def watching(
        self, steps: Iterable[int], enter: Callable[[int], None], hand_over: HandOver
    ) -> Iterator[None]:
        """Call `enter(step)` as the pass reaches a step, and `hand_over(edge, gradient)` as it leaves it.

        What `hand_over` returns, if anything, goes on in place of the gradient.
        """
        seen: set[Any] = set()
        with ExitStack() as hooks:
            for step in steps:
                waiting = list(self._roots.get(step, []))
                for root in waiting:
                    hooks.enter_context(root.register_prehook(lambda _, step=step: enter(step)))
                while waiting:
                    node = waiting.pop()
                    if node not in seen:
                        seen.add(node)
                        exits = self._follow(step, node, waiting)
                        hooks.enter_context(node.register_hook(_reporter(exits, hand_over)))
            yield

    @contextmanager
    def receiving(self, steps: Iterable[int], receive: Callable[[int, Any], None]) -> Iterator[None]:
        """Call `receive(step, gradient)` with the gradient of each of a step's results, before it is used."""

        def report(step: int, gradients: tuple[Any, ...]) -> None:
            for gradient in gradients:
                if gradient is not None:
                    receive(step, gradient)

        hooks = []
        try:
            for step in steps:
                for root in dict.fromkeys(self._roots.get(step, [])):
                    hooks.append(root.register_prehook(partial(report, step)))
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def _follow(self, step: int, node: Any, waiting: list[Any]) -> dict[int, Edge]:
        """Queue the node's successors within the step, and name those that belong to earlier steps."""
        exits = {}
        for slot, edge in enumerate(node.next_functions):
            owner = self._owners.get(edge) or self._leaves.get(id(getattr(edge[0], "variable", None)))
            if owner is not None and owner[0] < step:
                exits[slot] = Edge(step, owner[1].number, owner[0])
            elif edge[0] is not None and not hasattr(edge[0], "variable"):
                waiting.append(edge[0])
        return exits


def _reporter(exits: dict[int, Edge], hand_over: HandOver) -> Callable[..., Any]:
    def report(gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...] | None:
        answers = {
            slot: hand_over(key, gradients[slot])
            for slot, key in exits.items()
            if gradients[slot] is not None
        }
        replaced = {slot: answer for slot, answer in answers.items() if answer is not None}
        return tuple(replaced.get(slot, own) for slot, own in enumerate(gradients)) if replaced else None

    return report
