"""One step: call the reference, call the target, and note everything that either returned or changed."""

import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from types import GeneratorType
from typing import Any

import numpy as np
import torch

from autotest._findings import Input
from autotest._oracle.results import RESULT, SCALAR, as_tensor, is_number
from autotest._oracle.rules import rule_for
from autotest._program.replay import gradient_of
from autotest._program.steps import Call, Modes, Op
from autotest._program.tape import Tape
from autotest._program.tree import leaves, map_leaves
from autotest._proxy.foreign import counterpart
from autotest._proxy.gradient_hooks import GradientHooks
from autotest._proxy.left_gradients import note_reference_gradients, note_target_gradients
from autotest._proxy.objects import DualObject
from autotest._proxy.recorder import FAILED, Recorder, describe
from autotest._proxy.requires_grad import compare_requires_grad
from autotest._proxy.running import NO_CONTEXT, running
from autotest._proxy.sampling import Sampler, seed_generators
from autotest._proxy.undefined import zero_on_reference, zeroed_on_target, zeros_like
from autotest._proxy.values import Pair, Value, frozen, keeps_gradient
from autotest._proxy.writes import bystanders, shared_memory, written
from autotest.placement import Layout, Placement
from autotest.targets.protocol import Piece

_PLAIN_DATA = (
    str,
    bytes,
    int,
    set,
    frozenset,
    np.ndarray,
    np.generic,
    type(None),
    range,
    torch.dtype,
    torch.device,
    torch.layout,
    type(NotImplemented),
)
_VIEWS = "it writes to memory that another tensor shares, and frameworks differ in which results are views"


def side(node: Any, name: str) -> Any:
    """`node` with each dual object replaced by its "reference" or its "target"."""
    return map_leaves(lambda leaf: getattr(leaf, name) if isinstance(leaf, (Value, Pair)) else leaf, node)


class DualCall:
    """A call of one of torch's own functions. `args` and `kwargs` hold `Value`s that have their layouts."""

    def __init__(self, recorder: Recorder, op: Op, args: Any, kwargs: Any, placement: Placement) -> None:
        self.arguments, inputs, generators = (args, kwargs), list[Value](), list[torch.Generator]()

        def stand_in(leaf: Any) -> Any:
            if isinstance(leaf, Value):
                inputs.append(leaf)
                return leaf.var
            if isinstance(leaf, torch.Generator):
                generators.append(leaf)
            return leaf

        args, kwargs = map_leaves(stand_in, self.arguments)
        self._start(recorder, Call(op, args, kwargs, placement, Modes.now()), inputs)
        self.generators += generators

    def _start(self, recorder: Recorder, step: Call, inputs: list[Value]) -> None:
        self.recorder, self.op, self.step, self.inputs = recorder, step.op, step, inputs
        self.generators: list[torch.Generator] = [torch.default_generator]
        self.index = recorder.begin(step, _described(inputs))
        self.made: dict[str, Value] = {}  # the tensors among the results, by path
        self.new: list[Value] = []
        self.changed: list[Value] = []
        self.pairs: dict[str, DualObject] = {}
        self.leaves: list[Value] = []
        self.gradients: dict[Value, Value] = {}  # by leaf
        self.earlier_gradients: dict[Value, torch.Tensor | None] = {}  # the reference's, by leaf
        self.accumulated: set[Value] = set()  # drawn tensors to whose gradient the user's code has added
        self.reference_returned = False
        self.rule = rule_for(step.op.name)
        self.undefined: dict[str, torch.Tensor] = {}  # by path, the elements that mean nothing
        self.hooked: dict[Value, Any] = {}  # the copies that the target got; see `GradientHooks`
        self.graphs_differ: list[Value] = []  # only one side of these requires a gradient

    def reference_arguments(self) -> Any:
        return side(self.arguments, "reference")

    def call_reference(self) -> Any:
        args, kwargs = self.reference_arguments()
        with running(None), self._taping():
            return self.op.reference(*args, **kwargs)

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
        return _listed(self.call_reference())

    def call_target(self, arguments: Any = None) -> Any:
        """`arguments` gives the target's tensor for each input, for one of a random op's further draws."""
        tensor = arguments or self.target_tensors()
        args, kwargs = map_leaves(
            lambda leaf: (
                tensor(leaf) if isinstance(leaf, Value) else leaf.target if isinstance(leaf, Pair) else leaf
            ),
            self.arguments,
        )
        with self.autocast():
            return self.recorder.target.call(self.step.counterpart or self.op.target, args, kwargs)

    def autocast(self) -> AbstractContextManager[Any]:
        cast, device = self.step.modes.autocast, self.step.placement.type
        return torch.autocast(device, cast) if cast is not None and device != "cpu" else NO_CONTEXT

    def target_draw(self, tensor: Callable[[Value], Any]) -> dict[str, Any]:
        """The target's results by path, from one more call."""
        return dict(leaves(self.call_target(tensor)))

    def target_tensors(self) -> Callable[[Value], Any]:
        step, edges = self.step, self.recorder.edges
        if self.step.counterpart and step.memory:
            raise NotImplementedError(_VIEWS)
        if not (isinstance(edges, GradientHooks) and step.differentiable) or step.all_gradients:
            return _target_of
        self.hooked = hooked = {
            v: edges.hooked(self.index, v.placed, v.target) for v in dict.fromkeys(self.inputs)
        }
        for value in set(self.changed) & hooked.keys():
            value.target = hooked[value]  # the write goes into its graph
        return hooked.__getitem__

    def is_skipped(self) -> bool:
        return self.recorder.is_skipped(self.index, self.inputs)

    def is_runnable(self) -> bool:
        return all(value.target is not None for value in self.inputs)

    def agree(self, ok: bool) -> bool:
        return self.recorder.agree(self.index, ok, always=self.step.seed is not None)

    def conclude(self) -> None:
        """Both sides have run. torch's own functions leave nothing to do then."""

    def run(self) -> Any:
        """The reference's result, with `Value`s for its tensors and dual objects for what is not data."""
        recorder, step, index = self.recorder, self.step, self.index
        self.leaves = self.leaves_to_watch()
        self.earlier_gradients = {leaf: gradient_of(leaf.reference) for leaf in self.leaves}
        for value in self.inputs if self.op.custom else ():
            if value.reference.requires_grad:
                leaf = value.hidden_leaf or value
                step.leaves[value.placed] = leaf.var if keeps_gradient(leaf.reference) else None
        if recorder.target.calls is not None:
            with running(None):
                step.counterpart = counterpart(recorder.target.calls, step, *self.reference_arguments())
        states = [generator.get_state() for generator in self.generators if step.gradients is None]
        # An in-place op may change its argument's shape and strides, but not those of a detached alias.
        aliases = {v.placed: v.reference.detach() for v in self.inputs} if self.rule.undefined else {}
        result = self.reference_result()
        self.reference_returned = True
        if self.rule.undefined:
            self.undefined = zero_on_reference(self.rule, step, result, aliases)
        drawn = [generator.get_state() for generator in self.generators]
        if not all(map(torch.equal, states, drawn)):
            step.seed = zlib.crc32(b"".join(state.numpy().tobytes() for state in states))
        wrapped = self._note_reference(result)
        before = {value: value.piece for value in self.inputs}
        if self.is_skipped():
            self.lose()
        else:
            if step.seed is not None:
                seed_generators(recorder.target, self.generators, step.seed)
            ok = self.is_runnable() and recorder.attempt(index, lambda: self.run_target(result)) is not FAILED
            if not ok:
                for value in (*self.new, *self.changed):
                    value.target = None
            if not self.agree(ok):
                self.lose()
            elif step.seed is not None:
                Sampler(self, before).check()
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

    def _with_zeros(self, path: str, tensor: Any) -> Any:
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
        step.memory = shared_memory(self.changed, self.inputs)
        # A write through a view goes wrong because of its base's layout, so that counts as an input too.
        recorder.trace.seen.inputs[self.index] += _described(
            [v for v in self.changed if v not in self.inputs]
        )
        self._floating = bool(self.inputs) and all(value.floating for value in self.inputs)
        result = self.note_results(result)
        step.undefined = {self.made[path].placed: mask for path, mask in self.undefined.items()}
        step.changed = [value.placed for value in self.changed]
        for value in self.changed:
            value.floating &= self._floating
        step.differentiable = step.modes.grad and any(
            v.reference.requires_grad for v in (*self.new, *self.changed)
        )
        self._snapshot()
        return result

    def look_again(self) -> None:
        """At the containers among the arguments, which torch's own functions never change."""

    def also_watched(self) -> list[Value]:
        """The tensors besides the inputs that the step can reach."""
        return []

    def note_results(self, result: Any) -> Any:
        wrapped: dict[int, Any] = {}
        for path, leaf in leaves(result):
            if isinstance(leaf, torch.Tensor):
                wrapped[id(leaf)] = self.note_reference_tensor(path, leaf)
            elif is_number(leaf):
                self.recorder.trace.expected[self.index][SCALAR + path] = as_tensor(leaf)
            elif not isinstance(leaf, _PLAIN_DATA):  # such as a hook's handle
                wrapped[id(leaf)] = self.pairs[path] = DualObject(leaf, None, stateful=True)
        result = map_leaves(lambda leaf: wrapped.get(id(leaf), leaf), result)
        self.step.result = map_leaves(lambda leaf: leaf.var if isinstance(leaf, Value) else leaf, result)
        return result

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
        """Those whose `.grad` the step may set."""
        return []

    def run_target(self, reference_result: Any) -> None:
        result = _listed(self.call_target())
        due, got = dict(leaves(reference_result)), dict(leaves(result))
        if due.keys() != got.keys():
            self.note_mismatch(
                "shape", f"expected a result like {_outline(reference_result)}, actual {_outline(result)}"
            )
        else:
            for path, leaf in got.items():
                self._note_leaf(path, due[path], leaf)
        self.note_side_effects()

    def note_side_effects(self) -> None:
        note_target_gradients(self)
        self._note_changes()

    def note_mismatch(self, kind: str, message: str, path: str = "") -> None:
        if self.recorder.holds(self.index):
            witness = {"key": RESULT + path, "structure": self.op.custom}
            self.recorder.note(self.index, kind, message[:1000], witness=witness)

    def note_new_tensor(self, path: str, value: Value, tensor: Any) -> None:
        value.target = tensor = self._with_zeros(path, tensor)
        self.recorder.observe(self.index, value)
        compare_requires_grad(self, value, tensor)

    def note_number(self, path: str, leaf: Any) -> None:
        if self.recorder.holds(self.index):
            number = as_tensor(leaf)
            piece = Piece(number, tuple(number.shape), number.dtype, Layout.broadcast(self.step.placement))
            self.recorder.trace.seen.actual[self.index][SCALAR + path] = piece

    def _note_leaf(self, path: str, due: Any, leaf: Any) -> None:
        recorder, index = self.recorder, self.index
        if due is None and leaf is None:
            return
        tensor = recorder.target.adopt(leaf, self.step.placement)
        if path in self.pairs and leaf is not None and tensor is None:
            self.pairs[path].target = leaf
        elif (value := self.made.get(path)) and tensor is not None:
            if value.target is None and value in self.new:
                return self.note_new_tensor(path, value, tensor)
            tensor = self._with_zeros(path, tensor)
            if tensor is not value.target and recorder.holds(index):
                recorder.trace.expected[index][RESULT + path] = frozen(due)
                recorder.trace.seen.actual[index][RESULT + path] = recorder.read(tensor)
                compare_requires_grad(self, value, tensor, RESULT + path)
            else:  # `requires_grad_` changes no element, but makes a leaf
                recorder.note_edges(index, value)
                compare_requires_grad(self, value, tensor)
        elif is_number(due) and is_number(leaf):
            self.note_number(path, leaf)
        elif (
            value
            or tensor is not None
            or type(due) is not type(leaf)
            or (np.any(due != leaf) and not isinstance(due, torch.device))
        ):
            kind = "value" if self.step.gradients is None else "gradient"
            self.note_mismatch(kind, f"the result{path}: expected {_outline(due)}, actual {_outline(leaf)}")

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
                compare_requires_grad(self, value, self.hooked.get(value, value.target))
        for value in rest:
            if value in self.hooked and recorder.changed_on_target(replace(value, target=self.hooked[value])):
                value.target = self.hooked[value]
        surprises = [value for value in rest if recorder.changed_on_target(value)]
        is_backward = recorder.has_attributes and self.step.gradients is not None
        if self.changed or surprises or is_backward or not self.op.repeatable:
            others = bystanders(
                recorder.values, [*watched, *self.changed, *self.new, *self.gradients.values()]
            )
            viewers = [value for value in others if recorder.changed_on_target(value)]
            if viewers and self.changed and self.step.counterpart:
                raise NotImplementedError(_VIEWS)
            surprises += viewers
        for value in surprises:
            recorder.observe(self.index, value, on_all_ranks=False)


def _target_of(value: Value) -> Any:
    return value.target


def _listed(result: Any) -> Any:
    """A generator does its work only when it is used up."""
    return list(result) if isinstance(result, GeneratorType) else result


def _described(values: list[Value]) -> list[Input]:
    return [
        describe(value.piece.shape, value.piece.dtype, value.piece.layout) for value in values if value.piece
    ]


def _outline(node: Any) -> str:
    def brief(leaf: Any) -> Any:
        return f"tensor{tuple(leaf.shape)}" if isinstance(leaf, torch.Tensor) else leaf

    return repr(map_leaves(brief, node))
