"""Watch the modules of one side through a step: their outputs, and the gradients that enter and leave them.

Nothing is added to the autograd graph. The gradient that a module hands back to an input is read off the
module's own nodes, so that it is apart from what other modules add to the same tensor.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from autotest._adapters.dtensor.internals import frozen_copy
from autotest._recording.capture import internals
from autotest._recording.capture.names import Member
from autotest._recording.capture.values import results_in, tensors_in
from autotest._recording.format import Flow, TensorId


@dataclass
class ModuleCall:
    """A module's forward, while it runs."""

    member: Member
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    first_node: int
    inputs: dict[Hashable, str]  # the paths of those that need a gradient, by their place in the graph


def _edge(tensor: torch.Tensor) -> Hashable:
    return (tensor.grad_fn, tensor.output_nr) if tensor.grad_fn else id(tensor)


def _edges_from(node: Any) -> Iterator[tuple[int, Any, Hashable]]:
    for slot, (child, number) in enumerate(node.next_functions):
        if child is not None:
            is_leaf = child.name().endswith("AccumulateGrad")
            yield slot, child, id(child.variable) if is_leaf else (child, number)


def _nodes(tensors: Sequence[torch.Tensor], follows: Callable[[Any, Hashable], bool]) -> Iterator[Any]:
    """The graph behind the tensors, as far as `follows` lets it go on to a node along an edge."""
    left = list(dict.fromkeys(tensor.grad_fn for tensor in tensors if tensor.grad_fn))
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
        on_output: Callable[[TensorId, torch.Tensor], None],
        on_move: Callable[[str | None], None],
        on_enter: Callable[[ModuleCall], None],
        on_leave: Callable[[ModuleCall, Any], None],
        with_gradients: bool = True,
    ) -> None:
        """`on_move` hears which module is running, or None if none is, or if backward has got on."""
        self._on_output, self._on_move, self._on_enter, self._on_leave = (
            on_output,
            on_move,
            on_enter,
            on_leave,
        )
        self._with_gradients = with_gradients
        self.running: list[ModuleCall] = []
        self.ran: dict[str, None] = {}  # in the order in which they last returned
        self.gradients: dict[TensorId, dict[int, torch.Tensor]] = defaultdict(dict)  # the terms of each
        self.flow, self.clock = Flow(), itertools.count()
        self._outputs: dict[Hashable, list[TensorId]] = defaultdict(list)
        self._numbers: dict[Hashable, int] = {}
        self._hooked: dict[Hashable, list[TensorId]] = {}
        self._hooks = ExitStack()

    @contextmanager
    def watching(self, members: Sequence[Member]) -> Iterator[None]:
        visible = (member for member in reversed(members) if member.speaks and not member.is_hidden)
        with self._hooks:
            for member in {id(member.module): member for member in visible}.values():
                if not isinstance(member.module, torch.jit.ScriptModule):
                    hooks = partial(self._enter, member), partial(self._leave, member)
                    self._hooks.enter_context(internals.around_calls(member.module, *hooks))
            yield
        self._outputs.clear()  # they hold the graph, and so the model
        self._numbers.clear()
        self._hooked.clear()

    def next_call(self, name: str, path: str) -> TensorId:
        self.flow.calls[name, path] += 1
        return TensorId(name, path, self.flow.calls[name, path] - 1)

    def _enter(self, member: Member, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling() or internals.in_backward():
            return
        if not self.running and internals.in_shape_inference():
            return
        has_graph = self._with_gradients and torch.is_grad_enabled()
        given = reversed([*tensors_in(args), *tensors_in(kwargs)]) if has_graph else ()
        inputs = {_edge(tensor): path for path, tensor in given if tensor.requires_grad}
        self.running.append(ModuleCall(member, args, kwargs, internals.next_node_number(), inputs))
        self._on_move(member.name)
        with internals.unwatched():
            self._on_enter(self.running[-1])

    def _leave(self, member: Member, _: Any, __: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or internals.in_backward():
            return
        if not any(call.member is member for call in self.running):
            return
        while (call := self.running.pop()).member is not member:  # the model has caught an inner one's error
            pass
        with internals.unwatched():
            self._take_output(call, output)

    def _take_output(self, call: ModuleCall, output: Any) -> None:
        member = call.member
        self.ran.pop(member.name, None)
        self.ran[member.name] = None
        self._on_leave(call, output)
        caller = self.running[-1].member.name if self.running else None
        # A number that an inner module returns may well be a local size, so only the model's own count.
        outputs = tensors_in(output) if member.name else results_in(output)
        for path, value in outputs if member.is_last else ():
            tensor = self.next_call(member.name, path)
            self.flow.nodes[tensor].time, self.flow.nodes[tensor].caller = next(self.clock), caller
            self._on_output(tensor, value)
            if value.grad_fn:
                self._connect(tensor, value)
                self._watch_output(member, path, value, caller)
        if call.inputs and not member.is_partial:
            self._watch_inputs(call, [value for _, value in outputs])
        self._on_move(caller)

    def _number(self, edge: Hashable) -> int:
        return self._numbers.setdefault(edge, len(self._numbers))

    def _connect(self, tensor: TensorId, value: torch.Tensor) -> None:
        known, edges = self._outputs, [_edge(value)]
        if edges[0] not in known:
            nodes = _nodes([value], lambda _, edge: edge not in known)
            edges = [edge for node in nodes for _, _, edge in _edges_from(node)]
        self.flow.nodes[tensor].parents = {known[edge][-1] for edge in edges if edge in known}
        known[_edge(value)].append(tensor)

    def _watch_output(self, member: Member, path: str, value: torch.Tensor, caller: str | None) -> None:
        """An earlier hook may change the gradient. That then shows as a fault of this module's backward."""
        edge = _edge(value)
        if internals.has_backward_pre_hooks(member.module) or not (self._with_gradients and value.ndim):
            return
        if edge not in self._hooked:
            if internals.has_hooks(value):
                return
            self._hooked[edge] = []
            self._hooks.enter_context(value.register_hook(partial(self._keep, self._hooked[edge], 0)))
        gradient = self.next_call(member.name, f"output{path}")
        self._hooked[edge].insert(0, gradient)  # backward reaches the outer module first
        self.flow.nodes[gradient].tensor, self.flow.nodes[gradient].caller = self._number(edge), caller

    def _watch_inputs(self, call: ModuleCall, outputs: list[torch.Tensor]) -> None:
        returned = set(map(_edge, outputs))
        inputs = {edge: path for edge, path in call.inputs.items() if edge not in returned}
        own = [
            output
            for output in outputs
            if output.grad_fn and internals.node_number(output.grad_fn) >= call.first_node
        ]
        gradients: dict[Hashable, TensorId] = {}
        nodes = _nodes(own if inputs else [], lambda node, _: internals.node_number(node) >= call.first_node)
        takers = [
            (node, slot, edge) for node in nodes for slot, _, edge in _edges_from(node) if edge in inputs
        ]
        for term, (node, slot, edge) in enumerate(takers):
            if edge not in gradients:
                gradients[edge] = self.next_call(call.member.name, f"input{inputs[edge]}")
                self.flow.nodes[gradients[edge]].tensor = self._number(edge)
            self._hooks.enter_context(
                node.register_hook(partial(self._keep_slot, gradients[edge], term, slot))
            )

    def _keep_slot(self, tensor: TensorId, term: int, slot: int, gradients: Any, _: Any) -> None:
        self._keep([tensor], term, gradients[slot])

    def _keep(self, tensors: list[TensorId], term: int, gradient: torch.Tensor | None) -> None:
        if gradient is not None and gradient.layout is torch.strided:
            copy = frozen_copy(gradient)
            for tensor in tensors:
                self.gradients[tensor][term], self.flow.nodes[tensor].time = copy, next(self.clock)
            self._on_move(None)
