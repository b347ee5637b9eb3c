"""One step: call the reference, call the target, and note everything that either returned or changed."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from types import GeneratorType
from typing import Any

import torch

from autotest._core.objects.tree import leaves
from autotest._oracle.evidence.kinds import WrongStructure, WrongTensor
from autotest._oracle.tensors.results import RESULT, SCALAR, as_tensor
from autotest._program.autocast import following_autocast, reference_autocast
from autotest._program.replay import gradient_of
from autotest._program.steps import Call, Draw
from autotest._program.tape import Tape
from autotest._proxy.calls.foreign import ForeignTarget
from autotest._proxy.calls.left_gradients import note_reference_gradients, note_target_gradients
from autotest._proxy.calls.objects import DualObject
from autotest._proxy.calls.requires_grad import compare_requires_grad
from autotest._proxy.calls.sampling import Sampler, seed_generators
from autotest._proxy.calls.sides import Side, TorchTarget
from autotest._proxy.calls.state import CallState, described
from autotest._proxy.target.recorder import FAILED, Recorder
from autotest._proxy.tensors.running import running
from autotest._proxy.tensors.undefined import zero_on_reference, zeroed_on_target, zeros_like
from autotest._proxy.tensors.values import NO_CONTEXT, Value
from autotest._proxy.tensors.writes import bystanders, shared_memory, written
from autotest.placement import Layout
from autotest.targets.protocol import Piece


class DualCall(CallState, ABC):
    """One call on both sides; `run` has the order of events. Subclasses know how to pass the arguments."""

    def __init__(self, recorder: Recorder, step: Call, inputs: list[Value], reference: Side) -> None:
        super().__init__(recorder, step, inputs)
        calls = recorder.target.calls
        self.reference_side = reference
        self.target_side = TorchTarget() if calls is None else ForeignTarget(calls)
        self.pairs: dict[str, DualObject] = {}
        self.reference_returned = False
        self.undefined: dict[str, torch.Tensor] = {}  # by path, the elements that mean nothing

    @abstractmethod
    def reference_arguments(self) -> Any:
        """The `args` and `kwargs` of the reference."""

    @abstractmethod
    def call_target(self, operands: Callable[[Value], Any] | None = None) -> Any:
        """`operands` gives the target's tensor for each input, for one of a random op's further draws."""

    @abstractmethod
    def note_results(self, result: Any) -> Any:
        """Record what the reference returned, and return what the body gets for it."""

    @abstractmethod
    def run_target(self, reference_result: Any) -> None:
        """Call the target, and record what it returned and changed."""

    def call_reference(self) -> Any:
        args, kwargs = self.reference_arguments()
        cast = self.step.modes.autocast
        with running(None), self._taping(), reference_autocast(cast) if cast else following_autocast():
            return self.reference_side.run(self, args, kwargs)

    def may_keep_state(self) -> bool:
        return not self.op.repeatable

    def _taping(self) -> AbstractContextManager[Any]:
        """The judge cannot call code again that keeps state, so it gets the kernels that the code ran."""
        if not self.may_keep_state():
            return NO_CONTEXT
        trace = self.recorder.trace
        trace.tape = trace.tape or Tape()
        return trace.tape.recording(self.index, [value.reference for value in self.inputs])

    def reference_result(self) -> Any:
        return listed(self.call_reference())

    def target_draw(self, tensor: Callable[[Value], Any]) -> dict[str, Any]:
        """The target's results by path, from one more call."""
        return dict(leaves(self.call_target(tensor)))

    def is_skipped(self) -> bool:
        return self.recorder.is_skipped(self.index, self.inputs)

    def is_runnable(self) -> bool:
        return all(value.target is not None for value in self.inputs)

    def agree(self, ok: bool) -> bool:
        return self.recorder.agree(self.index, ok, always=self.step.draw is not None)

    def conclude(self) -> None:
        """Both sides have run. torch's own functions leave nothing to do then."""

    def run(self) -> Any:
        """The reference's result, with `Value`s for its tensors and dual objects for what is not data."""
        recorder, index = self.recorder, self.index
        self.leaves = self.leaves_to_watch()
        self.earlier_gradients = {leaf: gradient_of(leaf.reference) for leaf in self.leaves}
        self.target_side.prepare(self, self.reference_arguments)
        states = [generator.get_state() for generator in self.generators if self.step.gradients is None]
        # An in-place op may change its argument's shape and strides, but not those of a detached alias.
        aliases = {v.placed: v.reference.detach() for v in self.inputs} if self.rule.undefined else {}
        result = self.reference_result()
        self.reference_returned = True
        if self.rule.undefined:
            self.undefined = zero_on_reference(self.rule, self.step, result, aliases)
        drawn = [generator.get_state() for generator in self.generators]
        if not all(map(torch.equal, states, drawn)):
            self.amend(draw=Draw(zlib.crc32(b"".join(state.numpy().tobytes() for state in states))))
        wrapped = self._note_reference(result)
        before = {value: value.piece for value in self.inputs}
        if self.is_skipped():
            self.lose()
        else:
            if draw := self.step.draw:
                seed_generators(recorder.target, self.generators, draw.seed)
            ok = self.is_runnable() and recorder.attempt(index, lambda: self.run_target(result)) is not FAILED
            if not ok:
                for value in (*self.new, *self.changed):
                    value.target = None
            if not self.agree(ok):
                self.lose()
            elif draw:
                Sampler(self, draw, before, self.target_draw).check()
                self._snapshot()
        # The target may have drawn more on one rank than on another.
        for generator, state in zip(self.generators, drawn, strict=True):
            generator.set_state(state)
        for value in self.graphs_differ:
            value.graphs_differ = True
        self.conclude()
        recorder.end(index)
        return wrapped

    def lose(self) -> None:
        for value in (*self.new, *self.changed, *self.gradients.values()):
            value.lost, value.target = True, None
        for pair in self.pairs.values():
            pair._is_lost = True

    def with_zeros(self, path: str, tensor: Any) -> Any:
        recorder = self.recorder
        if self.rule.uninitialised:
            return zeros_like(recorder.target, tensor)
        if path not in self.undefined or self.rule.aliases or not recorder.holds(self.index):
            return tensor
        zeros = zeroed_on_target(recorder.target, tensor, self.undefined[path], recorder.link.rank)
        if tensor is self.made[path].target:
            self.made[path].target = zeros
        return zeros

    def _note_reference(self, result: Any) -> Any:
        recorder, step = self.recorder, self.step
        note_reference_gradients(self)
        self.look_again()
        # A backward pass may write to what the body has attached to a tensor, as to `weight.main_grad`.
        anywhere = not self.op.repeatable or (recorder.has_attributes and step.gradients is not None)
        self.changed = written(recorder.values, self.inputs + self.also_watched(), anywhere)
        # A write through a view goes wrong because of its base's layout, so that counts as an input too.
        recorder.trace.seen.inputs[self.index] += described([v for v in self.changed if v not in self.inputs])
        self._floating = bool(self.inputs) and all(value.floating for value in self.inputs)
        result = self.note_results(result)
        for value in self.changed:
            value.floating &= self._floating
        self.amend(
            memory=shared_memory(self.changed, self.inputs),
            undefined={self.made[path].placed: mask for path, mask in self.undefined.items()},
            changed=[value.placed for value in self.changed],
            differentiable=step.modes.grad
            and any(v.reference.requires_grad for v in (*self.new, *self.changed)),
        )
        self._snapshot()
        return result

    def look_again(self) -> None:
        """Look for changes in the containers among the arguments. torch's own functions make none."""

    def also_watched(self) -> list[Value]:
        """The tensors besides the inputs that the step can reach."""
        return []

    def note_reference_tensor(self, path: str, tensor: torch.Tensor) -> Value:
        recorder = self.recorder
        if self.rule.uninitialised:
            tensor.data.zero_()
        value = recorder.by_reference.get(id(tensor))
        if value is None or value.reference is not tensor:
            value = recorder.register(Value(tensor, recorder, floating=self._floating), self.step.placement)
            self.new.append(value)
        self.made[path] = value
        return value

    def _snapshot(self) -> None:
        for value in (*self.new, *self.changed):
            self.recorder.trace.expected[self.index][value.key] = value.take_snapshot()

    def leaves_to_watch(self) -> list[Value]:
        """The tensors whose `.grad` the step may set."""
        return []

    def note_side_effects(self) -> None:
        note_target_gradients(self)
        self._note_changes()

    def note_mismatch(self, kind: str, message: str, path: str = "") -> None:
        if self.recorder.holds(self.index):
            evidence = (WrongStructure if self.op.custom else WrongTensor)(key=RESULT + path)
            self.recorder.note(self.index, kind, message[:1000], evidence=evidence)

    def note_new_tensor(self, path: str, value: Value, tensor: Any) -> None:
        value.target = tensor = self.with_zeros(path, tensor)
        self.recorder.observe(self.index, value)
        compare_requires_grad(self, value, tensor)

    def note_number(self, path: str, leaf: Any) -> None:
        if self.recorder.holds(self.index):
            number = as_tensor(leaf)
            piece = Piece(number, tuple(number.shape), number.dtype, Layout.broadcast(self.step.placement))
            self.recorder.trace.seen.actual[self.index][SCALAR + path] = piece

    def _note_changes(self) -> None:
        """An argument is judged again only if the step changed it on either side."""
        recorder = self.recorder
        for value in self.changed:
            if value.target is not None:
                recorder.observe(self.index, value)
        watched = dict.fromkeys(self.inputs + self.also_watched())
        rest = [value for value in watched if value not in self.changed]
        for value in watched if self.op.custom else self.changed:
            if value in watched and value.target is not None:
                compare_requires_grad(self, value, self.copies.get(value, value.target))
        for value in rest:
            if value in self.copies and recorder.changed_on_target(replace(value, target=self.copies[value])):
                value.target = self.copies[value]
        surprises = [value for value in rest if recorder.changed_on_target(value)]
        is_backward = recorder.has_attributes and self.step.gradients is not None
        if self.changed or surprises or is_backward or not self.op.repeatable:
            others = bystanders(
                recorder.values, [*watched, *self.changed, *self.new, *self.gradients.values()]
            )
            viewers = [value for value in others if recorder.changed_on_target(value)]
            if viewers and self.changed:
                self.target_side.check_shared_write()
            surprises += viewers
        for value in surprises:
            recorder.observe(self.index, value, on_all_ranks=False)


def listed(result: Any) -> Any:
    """A generator does its work only when it is used up."""
    return list(result) if isinstance(result, GeneratorType) else result
