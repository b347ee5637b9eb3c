"""Watch the modules of one side through a step: their outputs, and the gradients that enter and leave them.

Nothing is added to the autograd graph. The gradient that a module hands back to an input is read off the
module's own nodes, so that it is apart from what other modules add to the same tensor.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from autotest._adapters.dtensor.internals import frozen_copy
from autotest._models import internals
from autotest._models.batches import tensors_in
from autotest._models.names import Member
from autotest._models.observations import Key, Spot


@dataclass
class Call:
    """A module's forward, while it runs."""

    member: Member
    args: tuple[Any, ...]
    first_node: int
    inputs: dict[Hashable, str]  # the paths of those that need a gradient, by their place in the graph


@dataclass
class Flow:
    """How the watched tensors are connected, which tells where a fault began."""

    parents: dict[Spot, set[Spot]] = field(default_factory=dict)  # the nearest outputs that one is made of
    tensors: dict[Spot, int] = field(default_factory=dict)  # gradients of one tensor have one number
    users: dict[Spot, str | None] = field(default_factory=dict)  # the module that an output went to
    times: dict[Spot, int] = field(default_factory=dict)  # when backward finished each gradient

    def time_of(self, spot: Spot) -> float:
        return self.times.get(spot, float("inf"))


def _edge(tensor: torch.Tensor) -> Hashable:
    return (tensor.grad_fn, tensor.output_nr) if tensor.grad_fn else id(tensor)


def _edges_from(node: Any) -> Iterator[tuple[int, Any, Hashable]]:
    for slot, (child, number) in enumerate(node.next_functions):
        if child is not None:
            yield (
                slot,
                child,
                id(child.variable) if child.name().endswith("AccumulateGrad") else (child, number),
            )


def _nodes(tensors: Sequence[torch.Tensor], follows: Callable[[Any, Hashable], bool]) -> Iterator[Any]:
    """The graph behind the tensors, as far as `follows` lets it go on to a node along an edge."""
    left = list(dict.fromkeys(each.grad_fn for each in tensors if each.grad_fn))
    seen = set(left)
    while left:
        yield (node := left.pop())
        for _, child, edge in _edges_from(node):
            if child not in seen and follows(child, edge):
                seen.add(child)
                left.append(child)


class Watcher:
    """The hooks of one step. What a checkpoint computes again, or a pipeline only tries out, is not seen."""

    def __init__(
        self,
        on_output: Callable[[Spot, torch.Tensor], None],
        on_move: Callable[[str | None], None],
        with_gradients: bool = True,
    ) -> None:
        """`on_move` hears which module is running, or None if none is, or if backward has got on."""
        self.on_output, self.on_move, self.with_gradients = on_output, on_move, with_gradients
        self.on_enter: Callable[[Call], None] = lambda call: None
        self.on_leave: Callable[[Call, Any], None] = lambda call, output: None
        self.calls: list[Call] = []
        self.ran: dict[str, None] = {}  # in the order in which they last returned
        self.counts = Counter[Key]()
        self.gradients: dict[Spot, dict[int, torch.Tensor]] = defaultdict(dict)  # the terms of each
        self.flow, self.clock = Flow(), itertools.count()
        self._outputs: dict[Hashable, list[Spot]] = defaultdict(list)
        self._numbers: dict[Hashable, int] = {}
        self._hooked: dict[Hashable, list[Spot]] = {}
        self._hooks = ExitStack()

    @contextmanager
    def watching(self, members: Sequence[Member]) -> Iterator[None]:
        distinct = {id(each.module): each for each in reversed(members) if each.speaks and not each.is_hidden}
        with self._hooks:
            for member in distinct.values():
                if not isinstance(member.module, torch.jit.ScriptModule):
                    hooks = partial(self._enter, member), partial(self._leave, member)
                    self._hooks.enter_context(internals.around_calls(member.module, *hooks))
            yield
        self._outputs.clear()  # they hold the graph, and so the model
        self._numbers.clear()
        self._hooked.clear()

    def _spot(self, name: str, path: str) -> Spot:
        self.counts[name, path] += 1
        return Spot(name, path, self.counts[name, path] - 1)

    def _enter(self, member: Member, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling() or internals.in_backward():
            return
        if not self.calls and internals.in_shape_inference():
            return
        given = reversed([*tensors_in(args), *tensors_in(kwargs)])
        inputs = {_edge(each): path for path, each in given if each.requires_grad}
        self.calls.append(Call(member, args, internals.next_node_number(), inputs))
        self.on_move(member.name)
        self.on_enter(self.calls[-1])

    def _leave(self, member: Member, _: Any, __: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or internals.in_backward():
            return
        if not any(call.member is member for call in self.calls):
            return
        while (call := self.calls.pop()).member is not member:  # the model has caught an inner one's error
            pass
        self.ran.pop(member.name, None)
        self.ran[member.name] = None
        self.on_leave(call, output)
        outer, outputs = self.calls[-1].member.name if self.calls else None, tensors_in(output)
        for path, tensor in outputs if member.is_last else ():
            spot = self._spot(member.name, path)
            self.on_output(spot, tensor)
            if tensor.grad_fn:
                self._connect(spot, tensor)
                self._watch_output(member, path, tensor, outer)
        if self.with_gradients and not member.is_partial:
            self._watch_inputs(call, [tensor for _, tensor in outputs])
        self.on_move(outer)

    def _number(self, edge: Hashable) -> int:
        return self._numbers.setdefault(edge, len(self._numbers))

    def _connect(self, spot: Spot, tensor: torch.Tensor) -> None:
        known, edges = self._outputs, [_edge(tensor)]
        if edges[0] not in known:
            nodes = _nodes([tensor], lambda _, edge: edge not in known)
            edges = [edge for node in nodes for _, _, edge in _edges_from(node)]
        self.flow.parents[spot] = {known[edge][-1] for edge in edges if edge in known}
        known[_edge(tensor)].append(spot)

    def _watch_output(self, member: Member, path: str, tensor: torch.Tensor, user: str | None) -> None:
        """An earlier hook may change the gradient. That then shows as a fault of this module's backward."""
        edge = _edge(tensor)
        if internals.has_backward_pre_hooks(member.module) or not (self.with_gradients and tensor.ndim):
            return
        if edge not in self._hooked:
            if internals.has_hooks(tensor):
                return
            self._hooked[edge] = []
            self._hooks.enter_context(tensor.register_hook(partial(self._keep, self._hooked[edge], 0)))
        spot = self._spot(member.name, f"output{path}")
        self._hooked[edge].insert(0, spot)  # backward reaches the outer module first
        self.flow.tensors[spot], self.flow.users[spot] = self._number(edge), user

    def _watch_inputs(self, call: Call, outputs: list[torch.Tensor]) -> None:
        returned = set(map(_edge, outputs))
        inputs = {edge: path for edge, path in call.inputs.items() if edge not in returned}
        own = [
            each
            for each in outputs
            if each.grad_fn and internals.node_number(each.grad_fn) >= call.first_node
        ]
        spots: dict[Hashable, Spot] = {}
        nodes = _nodes(own if inputs else [], lambda node, _: internals.node_number(node) >= call.first_node)
        takers = [
            (node, slot, edge) for node in nodes for slot, _, edge in _edges_from(node) if edge in inputs
        ]
        for term, (node, slot, edge) in enumerate(takers):
            if edge not in spots:
                spots[edge] = self._spot(call.member.name, f"input{inputs[edge]}")
                self.flow.tensors[spots[edge]] = self._number(edge)
            self._hooks.enter_context(node.register_hook(partial(self._keep_slot, spots[edge], term, slot)))

    def _keep_slot(self, spot: Spot, term: int, slot: int, gradients: Any, _: Any) -> None:
        self._keep([spot], term, gradients[slot])

    def _keep(self, spots: list[Spot], term: int, gradient: torch.Tensor | None) -> None:
        if gradient is not None and gradient.layout is torch.strided:
            copy = frozen_copy(gradient)
            for spot in spots:
                self.gradients[spot][term], self.flow.times[spot] = copy, next(self.clock)
            self.on_move(None)
