"""Look at each call of a model, and at the backward pass that goes through it."""

import functools
import sys
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module

from autotest._recording.capture.internals import in_shape_inference
from autotest._recording.script import digests, internals, labels
from autotest._recording.script.draws import DrawWatch
from autotest._recording.script.events import (
    ARGUMENTS,
    DRAWS,
    Alive,
    Backward,
    Call,
    Calling,
    Layer,
    Ranks,
    Seen,
    Value,
)
from autotest._recording.script.probe import Probe
from autotest._recording.script.tensors import has_own_dispatch, is_term, local_values, overwrite, tensors_in
from autotest._recording.script.weights import WeightWatch

# How many calls without gradients are recorded in full: between two backward passes, and with no optimizer.
_MOST_BESIDE_TRAINING, MOST_INFERENCE_CALLS = 16, 100
_STEPS_FOR_LAYOUT = 2
_COARSENESS = {"bfloat16": 3, "float16": 2, "float32": 1, "float64": 0}


@dataclass
class _Running:
    """The outermost call, while it runs."""

    call: Call
    is_recorded: bool
    collectives: dict[Ranks, int]
    earlier_data_call: int | None
    thread: int = field(default_factory=threading.get_ident)
    open_layers: list[Layer] = field(default_factory=list)
    dtypes: set[str] = field(default_factory=set)


def _is_made_up(tensors: list[torch.Tensor]) -> bool:
    """Tracing calls a model on tensors that mean nothing, as does a pipeline to learn their shapes."""
    if any(
        type(tensor).__name__ in ("FakeTensor", "FunctionalTensor") or tensor.is_meta for tensor in tensors
    ):
        return True
    return torch.jit.is_tracing() or ("torch.distributed.pipelining" in sys.modules and in_shape_inference())


class CallWatch:
    def __init__(self, probe: Probe, weights: WeightWatch, draws: DrawWatch) -> None:
        self._probe, self._weights, self._draws = probe, weights, draws
        self.running: _Running | None = None
        self.wants_layers = False  # a call is being recorded in full
        self._calls = self._tensors = self._without_grad = 0
        self._numbers: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}  # of the modules' results
        self._results: dict[int, weakref.ref[Any]] = {}  # the models' results' storages
        self._backward: Backward | None = None
        self._note_gradient = probe.guarded(self._gradient_came)

    def enter(self, module: Module, args: Any, kwargs: Any, has_grad: bool, precision: str | None) -> bool:
        """Whether `leave` is due."""
        probe, models = self._probe, self._probe.models
        if internals.is_transformed():
            return False
        if (running := self.running) is not None:
            if (name := models.name_of(module)) is None or running.thread != threading.get_ident():
                return False
            running.open_layers.append(self._layer(module, name, args, kwargs, running))
            return True
        if models.knows(module) and not models.has_tensors(module):
            labels.hand_to_criterion(probe, module, args)
            return False
        if _is_made_up([tensor for _, tensor in tensors_in((args, kwargs))]):
            return False
        if is_new := not models.knows(module):
            models.discover(module, probe.optimized())
        if (name := models.name_of(module)) is None or not models.has_tensors(module):
            labels.hand_to_criterion(probe, module, args)
            return False
        models.note_call(module)
        if not self._calls:
            probe.process.send(Alive(has_model=True))
        if has_grad and probe.has_taken_last_step:  # an early stage of a pipeline will get no further
            probe.flush()
            probe.process.send(Alive(has_model=True, step=probe.coming_step))
        if has_grad:
            probe.sees_forward = True
            self._weights.look_after_trial()
            self._weights.open_step()
        if is_new and (has_grad or probe.records()):
            self._weights.look(only_new=True)
        self._calls, self._without_grad = self._calls + 1, self._without_grad + (not has_grad)
        is_training = probe.steps or next(probe.optimized(), None) is not None
        is_within = (
            self._without_grad <= _MOST_BESIDE_TRAINING
            if is_training
            else self._calls <= MOST_INFERENCE_CALLS
        )
        is_recorded = probe.records() and (is_within or (has_grad and bool(is_training)))
        counts = internals.collective_counts() if probe.steps < _STEPS_FOR_LAYOUT else {}
        running = _Running(
            Call(self._calls, [], has_grad),
            is_recorded,
            counts,
            probe.data_call,
            dtypes={precision} if precision else set(),
        )
        running.open_layers.append(layer := self._layer(module, name, args, kwargs, running))
        if any(value.seen for value in layer.inputs):
            probe.data_call = self._calls if is_recorded else None
            if is_recorded and (probe.asks_for(ARGUMENTS) or probe.asks_for(DRAWS)):
                self._ask(layer, args, kwargs, running)
        self._draws.begin_call(is_recorded)
        self.running, probe.depth = running, probe.depth + 1
        self.wants_layers = is_recorded
        return True

    def _ask(self, layer: Layer, args: Any, kwargs: Any, running: _Running) -> None:
        answer = self._probe.ask(Calling(self._calls, layer, running.call.has_grad))
        tensors = dict([*tensors_in(args), *tensors_in(kwargs)])
        for value in layer.inputs:
            if value.path in answer.files:
                overwrite(tensors[value.path], self._probe.store.get(answer.files[value.path]))
                value.seen = self._probe.see(tensors[value.path].data, True, has_norm=True, has_rows=True)

    def _layer(self, module: Module, name: str, args: Any, kwargs: Any, running: _Running) -> Layer:
        """Data is looked for until the first module returns, since a wrapper may unpack the batch."""
        layer = Layer(name, type(module).__name__, len(running.open_layers), module.training, [])
        for path, tensor in (*tensors_in(args), *tensors_in(kwargs)):
            reference, number = self._numbers.get(id(tensor), (None, 0))
            layer.inputs.append(value := Value(path, number if reference and reference() is tensor else 0))
            if running.call.layers or value.number or self._is_result(tensor):
                continue
            is_data = not tensor.requires_grad or (
                tensor.is_leaf and not isinstance(tensor, torch.nn.Parameter)
            )
            if is_data and (values := local_values(tensor)) is not None:
                value.seen = self._probe.see(values, running.is_recorded, has_norm=True, has_rows=True)
                value.needs_gradient = tensor.requires_grad
        return layer

    def _is_result(self, tensor: torch.Tensor) -> bool:
        """Whether it is a view of what a model has returned, as after `detach`."""
        if has_own_dispatch(tensor) or tensor.layout is not torch.strided or tensor.is_nested:
            return False
        storage = tensor.untyped_storage()
        return (reference := self._results.get(id(storage))) is not None and reference() is storage

    def leave(self, output: Any, has_returned: bool) -> None:
        probe, running = self._probe, self.running
        assert running is not None
        layer = running.open_layers.pop()
        if not running.open_layers:
            self.running, self.wants_layers, probe.depth = None, False, probe.depth - 1
        if not has_returned:
            return
        layer.outputs = [self._output(path, tensor, layer, running) for path, tensor in tensors_in(output)]
        running.call.layers.append(layer)
        if running.open_layers:
            return
        call, now = running.call, internals.collective_counts() if running.collectives else {}
        groups = [ranks for ranks, count in now.items() if count != running.collectives.get(ranks, 0)]
        call.talks_with = tuple(sorted({rank for ranks in groups for rank in ranks}))
        call.precision = max(
            running.dtypes & _COARSENESS.keys(), key=_COARSENESS.__getitem__, default="float32"
        )
        call.random_state = self._draws.end_call()
        is_frozen = not any(tensor.requires_grad for _, tensor in tensors_in(output))
        if not call.has_grad or is_frozen:  # what is drawn after such a call is data for a later one
            probe.data_call = running.earlier_data_call
        probe.emit(call)
        if running.is_recorded or self._calls == 1:
            probe.flush_if_free()

    def _output(self, path: str, tensor: torch.Tensor, layer: Layer, running: _Running) -> Value:
        reference, number = self._numbers.get(id(tensor), (None, 0))
        if is_new := not (reference and reference() is tensor):
            number = self._tensors = self._tensors + 1
            numbers, key = self._numbers, id(tensor)
            numbers[key] = weakref.ref(tensor, lambda _: numbers.pop(key, None)), number
        value, is_outermost = Value(path, number), not layer.depth
        if (values := local_values(tensor)) is None:
            return value
        running.dtypes.add(digests.dtype_text(values.dtype))
        value.seen = self._see(
            tensor, values, running.is_recorded, may_sketch=not is_outermost or running.call.has_grad
        )
        if is_outermost and not has_own_dispatch(tensor):
            results, storage = self._results, tensor.untyped_storage()
            results[key := id(storage)] = weakref.ref(storage, lambda _: results.pop(key, None))
        if tensor.grad_fn is not None and (is_new or is_outermost):
            keeps = running.is_recorded and is_new
            tensor.register_hook(
                functools.partial(self._note_gradient, running.call.number, number if keeps else 0)
            )
        return value

    def _see(self, tensor: torch.Tensor, values: torch.Tensor, keeps: bool, may_sketch: bool) -> Seen:
        is_sketch = keeps and may_sketch and digests.is_wide(values)
        seen = self._probe.see(digests.sketch(values) if is_sketch else values, keeps, has_norm=True)
        seen.shape, seen.is_sketch, seen.is_term = tuple(values.shape), is_sketch, is_term(tensor)
        seen.dtype = digests.dtype_text(values.dtype)
        return seen

    def _gradient_came(self, call: int, number: int, gradient: torch.Tensor | None) -> None:
        if (backward := self._backward) is None or gradient is None:
            return
        if call not in backward.calls:
            backward.calls.append(call)
        if number and (values := local_values(gradient)) is not None:
            backward.gradients.append(Value("", number, self._see(gradient, values, True, may_sketch=True)))

    def begin_backward(self, roots: Any, accumulates: bool) -> bool:
        """Whether `end_backward` is due."""
        probe, roots = self._probe, [root for root in roots if isinstance(root, torch.Tensor)]
        if _is_made_up(roots):
            return False
        if not self._calls:  # the model runs inside a compiled function, or is made of plain tensors
            probe.models.discover(None, probe.optimized())
            probe.models.sort_optimized(probe.optimized())
            self._calls = 1
        if probe.has_backward:
            self._weights.look_after_trial()
        self._weights.open_step()
        if probe.has_taken_last_step:
            probe.halt()
        self._backward = backward = Backward([], None, step=probe.coming_step)
        losses = [
            values for root in roots if root.numel() == 1 and (values := local_values(root)) is not None
        ]
        backward.has_more_loss = 0 < len(losses) < len(roots)
        if losses and len(losses) == len(roots):
            loss = functools.reduce(torch.add, [values.real.reshape(()) for values in losses])
            backward.loss = probe.see(loss, False)
            backward.loss.is_term, backward.accumulates = any(map(is_term, roots)), accumulates
            probe.read(loss, functools.partial(setattr, backward, "value"))
        probe.depth, probe.has_backward, self._without_grad = probe.depth + 1, True, 0
        self._draws.is_in_backward = True
        return True

    def end_backward(self) -> None:
        probe, backward, self._backward = self._probe, self._backward, None
        assert backward is not None
        probe.depth, probe.data_call, self._draws.is_in_backward = probe.depth - 1, None, False
        backward.reached = self._weights.after_backward(backward.step)
        probe.emit(backward)
        probe.flush_if_free()
