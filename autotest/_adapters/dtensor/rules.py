"""DTensor's sharding rules, and a dispatch mode that watches each call that goes through one."""

import functools
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from autotest._adapters.dtensor import factories, internals, propagation, registries
from autotest._catalog.overloads import written_tensors
from autotest._core.objects.tree import leaves_of_type, map_leaves
from autotest.placement import Layout, Placement
from autotest.targets._origins import unwrapped
from autotest.targets._rules import Function, OpCall, RuleDecision, ShardingRule
from autotest.targets.protocol import Piece

_FACTORIES = {
    f"torch.distributed.tensor.{name}": getattr(factories, name)
    for name in ("ones", "zeros", "full", "empty", "rand", "randn")
}


class DTensorRules:
    """`ShardingRules` describes each member."""

    factories: Mapping[str, Function] = _FACTORIES

    def __init__(self, read: Callable[[DTensor], Piece]) -> None:
        self._read = read
        self._report: Callable[[OpCall], None] | None = None
        self.cached: dict[Any, list[Any]] = {}  # by op, the watched calls that the cache has an entry for
        self.copies: dict[
            int, tuple[Any, OpCall]
        ] = {}  # by id: memory of views that are copies, and their call

    def forget(self) -> None:
        """The caches have been cleared."""
        self.cached.clear()
        self.copies.clear()

    def registered(self) -> Sequence[Function]:
        return registries.registered()

    def decomposed(self) -> Sequence[Function]:
        return registries.decomposed()

    def rule_of(self, op: Function) -> ShardingRule | None:
        if op in _FACTORIES.values():
            return registries.described(internals.MAKE_TENSOR, "handler")
        return registries.rule_of(op)

    def redistribution(self) -> ShardingRule | None:
        return registries.described(internals.REDISTRIBUTE, "handler")

    def offered(self, op: Function, args: Any, kwargs: Any, placement: Placement) -> list[list[Layout]]:
        return propagation.offered(op, args, kwargs, placement)

    @contextmanager
    def watching(self, report: Callable[[OpCall], None]) -> Iterator[None]:
        self._report = report
        try:
            with _OpCallMode(self):
                yield
        finally:
            self._report = None

    def moved(self, tensor: DTensor, layout: Layout, move: Callable[[], DTensor]) -> DTensor:
        """Make a redistribution, which no dispatch mode sees."""
        if self._report is None:
            return move()
        with self.noting("", torch.clone, (tensor,), {}) as call:
            call.decision = lambda: RuleDecision(None, [layout], [layout])
            call.result = move()
            return call.result

    def called(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        """Make a call. If it is a factory's, no dispatch mode sees that either."""
        names = [name for name, each in _FACTORIES.items() if each is function] if self._report else []
        if not names:
            return function(*args, **kwargs)
        with self.noting(names[0], function, args, kwargs) as call:
            call.decision = lambda: RuleDecision(self.rule_of(function), [call.args[0].layout])
            call.result = function(*args, **kwargs)
            return call.result

    @contextmanager
    def noting(self, name: str, function: Function, args: Any, kwargs: Any) -> Iterator[OpCall]:
        """Report a call. The block makes it, and sets its `result`."""
        tensors = leaves_of_type(torch.Tensor, (args, kwargs))
        placement = self._read(next(each for each in tensors if isinstance(each, DTensor))).layout.placement

        def copied(nest: Any) -> Any:
            with _disable_current_modes():
                return map_leaves(lambda leaf: self._piece(leaf, placement), nest)

        call = OpCall(
            name, function, copied(tuple(args)), copied(kwargs), [each.stride() for each in tensors]
        )
        try:
            yield call
            call.result, call.after = copied(call.result), copied(tensors)
        except BaseException as error:
            frames = traceback.walk_tb(unwrapped(error).__traceback__)
            was_moving = any(frame.f_code is internals.REDISTRIBUTE.__code__ for frame, _ in frames)
            call.result, call.raised = None, "redistribution" if was_moving or not name else "op"
            raise
        finally:
            if self._report:
                self._report(call)

    def _piece(self, leaf: Any, placement: Placement) -> Any:
        if isinstance(leaf, DTensor):
            piece = self._read(leaf)
            return replace(piece, local=piece.local.clone())
        if isinstance(leaf, torch.Tensor):
            return Piece(_snapshot(leaf), tuple(leaf.shape), leaf.dtype, Layout.broadcast(placement))
        return leaf


def _snapshot(tensor: torch.Tensor) -> torch.Tensor:
    return internals.settled(tensor).to("cpu", copy=True)


def _memory(tensor: Any) -> Any:
    return internals.local_tensor(tensor).untyped_storage()


class _OpCallMode(TorchDispatchMode):
    """Sees each call on DTensors, and within it the kernel's call on this rank's shards."""

    def __init__(self, rules: DTensorRules) -> None:
        super().__init__()
        self._rules, self._is_forwarding = rules, False
        self._running: list[OpCall] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not any(issubclass(each, DTensor) for each in types):
            self._note_kernel(func, args, kwargs)
            return func(*args, **kwargs)
        if self._is_forwarding:
            self._is_forwarding = False
            return NotImplemented  # so DTensor gets the call, with this mode still on
        return self._forward(func, args, kwargs)

    def _note_kernel(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """The last such call is the kernel's. Earlier ones work out shapes, or belong to a redistribution."""
        call: Any = self._running[-1] if self._running else None
        if call and func.overloadpacket is call.function.overloadpacket:
            tensors = leaves_of_type(torch.Tensor, (args, kwargs))
            if all(map(internals.has_elements, tensors)):
                call.received = [*map(_snapshot, tensors)]

    def _forward(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        rules, schema = self._rules, propagation.schema_of(func, args, kwargs)
        with rules.noting(str(func), func, args, kwargs) as call:
            (hits, misses), result = propagation.cache_counts(), None
            self._is_forwarding = True
            self._running.append(call)
            try:
                with self:
                    result = call.result = func(*args, **kwargs)
            finally:
                self._is_forwarding = False
                self._running.pop()
                now, cached = propagation.cache_counts(), rules.cached.setdefault(func, [])
                earlier = cached[:] if now[0] > hits and now[1] == misses else None
                cached += [schema] * (earlier is None and schema is not None)
                specs = propagation.specs_in(result)
                call.decision = functools.cache(lambda: propagation.decision(func, schema, specs, earlier))
            self._follow_views(func, args, kwargs, call)
            return result

    def _follow_views(self, func: Any, args: Any, kwargs: dict[str, Any], call: OpCall) -> None:
        copies = self._rules.copies
        if func.is_view and isinstance(args[0], DTensor):
            for memory in map(_memory, leaves_of_type(DTensor, call.result)):
                if memory is not _memory(args[0]):
                    copies[id(memory)] = memory, call
        tensors = leaves_of_type(torch.Tensor, (args, kwargs))
        for written in (tensors[at] for at in written_tensors(func, args, kwargs) if copies):
            if isinstance(written, DTensor) and id(_memory(written)) in copies:
                call.written_copy = copies[id(_memory(written))][1]
