"""Tell of each tensor of a generation which decoding step it belongs to, and which module wrote it.

The model hands back the caches of all layers together, after the last has run. To name the layer of a wrong
one, it has to take its place in time where it was written.
"""

import bisect
from typing import Any
from weakref import WeakKeyDictionary

import torch

from autotest._recording.capture import internals
from autotest._recording.capture.side_effects import arguments_of
from autotest._recording.capture.values import values_under
from autotest._recording.capture.watching import ModuleCall, Watcher
from autotest._recording.format import Node, TensorId, argument_id


def _storage(value: Any) -> Any:
    is_dense = isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested
    return value.untyped_storage() if is_dense else None


class GenerationTracer(internals.ModelOnlyMode):
    """Enter it while the plain model generates, tell it what the watcher sees, and `finish` it."""

    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self._watcher = watcher
        self._writes: WeakKeyDictionary[Any, tuple[str | None, float]] = WeakKeyDictionary()  # who, and when
        self._model_calls: list[float] = []  # when each began
        self._after_choices: list[float] = []  # when a module was first called again after a token's choice
        self._has_chosen = False
        self._latest_call = -1.0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, running = op(*args, **(kwargs or {})), self._watcher.running
        if not getattr(op, "is_view", False):
            write = running[-1].member.name if running else None, next(self._watcher.clock)
            for storage in map(_storage, result if isinstance(result, tuple | list) else [result]):
                if storage is not None:
                    self._writes[storage] = write
        return result

    def enter(self, call: ModuleCall) -> None:
        if len(self._watcher.running) == 1:
            self._latest_call = next(self._watcher.clock)
            if call.member.is_whole_model:
                self._model_calls.append(self._latest_call)
            if self._has_chosen:
                self._after_choices.append(self._latest_call)
            self._has_chosen = False

    def decide(self) -> None:
        self._has_chosen |= self._latest_call >= 0 and not self._watcher.running

    def output(self, tensor: TensorId, value: torch.Tensor) -> None:
        """What a module returns is its caller's from then on."""
        node, storage = self._watcher.flow.nodes[tensor], _storage(value)
        if storage is not None and self._writes.get(storage, (None,))[0] == tensor.name:
            self._writes[storage] = node.caller, node.time
        else:
            self._place(node, storage)

    def leave(self, call: ModuleCall) -> None:
        if call.member.is_whole_model:
            for path, value in values_under(arguments_of(call)).items():
                node = self._watcher.flow.nodes[argument_id(TensorId("", path, len(self._model_calls) - 1))]
                node.time = next(self._watcher.clock)
                self._place(node, _storage(value))

    def _place(self, node: Node, storage: Any) -> None:
        writer, time = (None, 0.0) if storage is None else self._writes.get(storage, (None, 0.0))
        if writer and all(call.member.name != writer for call in self._watcher.running):
            node.writer, node.time = writer, time if time > self._latest_call else node.time

    def finish(self) -> None:
        """A prompt may take several calls. Where no token is seen to be chosen, each call is a step."""
        has_choices = self._after_choices or self._has_chosen
        starts = self._after_choices if has_choices else self._model_calls[1:]
        for node in self._watcher.flow.nodes.values():
            node.decoding_step = bisect.bisect(starts, node.time)
