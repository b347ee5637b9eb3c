"""One step: call the reference, call the target, and note everything that either returned or changed."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from types import GeneratorType
from typing import Any

import numpy as np
import torch

from autotest._draw.seeds import rewinding
from autotest._findings import Input
from autotest._oracle.results import RESULT, SCALAR, as_tensor, is_number, tensors_within
from autotest._oracle.rules import rule_for
from autotest._program.steps import Call, Modes, Op
from autotest._program.tree import leaves, map_leaves
from autotest._proxy.blanks import blank_reference, blanked, zeros_like
from autotest._proxy.errors import is_expected, message_of
from autotest._proxy.foreign import counterpart
from autotest._proxy.recorder import FAILED, Recorder, describe
from autotest._proxy.refusals import is_refusal
from autotest._proxy.running import NO_CONTEXT, running
from autotest._proxy.sampling import Sampler, seed_generators
from autotest._proxy.taps import Taps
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
    """`args` and `kwargs` hold `Value`s that have their layouts."""

    def __init__(self, recorder: Recorder, op: Op, args: Any, kwargs: Any, placement: Placement) -> None:
        self.recorder, self.op, self.arguments = recorder, op, (args, kwargs)
        self.inputs: list[Value] = []
        self.generators: list[torch.Generator] = [torch.default_generator]
        args, kwargs = map_leaves(self._stand_in, self.arguments)
        self.step = Call(op, args, kwargs, placement, Modes.now())
        self.index = recorder.begin(self.step, _described(self.inputs))
        self.made: dict[str, Value] = {}  # the tensors among the results, by path
        self.new: list[Value] = []
        self.changed: list[Value] = []
        self.pairs: dict[str, Pair] = {}
        self.leaves: list[Value] = []
        self.gradients: dict[Value, Value] = {}  # by leaf
        self.reference_returned = False
        self.rule = rule_for(op.name)
        self.undefined: dict[str, torch.Tensor] = {}  # by path, the elements that mean nothing
        self._tapped: dict[Value, Any] = {}  # the copies that the target got; see `Taps`

    def _stand_in(self, leaf: Any) -> Any:
        if isinstance(leaf, Value):
            self.inputs.append(leaf)
            return leaf.var
        if isinstance(leaf, torch.Generator):
            self.generators.append(leaf)
        return leaf

    def call_reference(self) -> Any:
        args, kwargs = side(self.arguments, "reference")
        # The user's code may draw from NumPy or `random`, and both sides should get the same.
        with running(None), rewinding(with_torch=False) if self.op.custom else NO_CONTEXT:
            return self.op.reference(*args, **kwargs)

    def call_target(self, arguments: Any = None) -> Any:
        args, kwargs = arguments or self._target_arguments()
        target, cast = self.recorder.target, self.step.modes.autocast
        on_gpu = cast is not None and self.step.placement.type != "cpu"
        with (
            target.allowing_constants() if self.op.custom else NO_CONTEXT,
            torch.autocast(self.step.placement.type, cast) if on_gpu else NO_CONTEXT,
        ):
            return target.call(self.step.counterpart or self.op.target, args, kwargs)

    def _target_arguments(self) -> Any:
        step, edges = self.step, self.recorder.edges
        if self.step.counterpart and step.memory:
            raise NotImplementedError(_VIEWS)
        if not (isinstance(edges, Taps) and step.differentiable) or step.all_gradients:
            return side(self.arguments, "target")
        self._tapped = tapped = {
            v: edges.tapped(self.index, v.placed, v.target) for v in dict.fromkeys(self.inputs)
        }
        for value in set(self.changed) & tapped.keys():
            value.target = tapped[value]  # the write goes into its graph
        return side(
            map_leaves(lambda leaf: tapped[leaf] if isinstance(leaf, Value) else leaf, self.arguments),
            "target",
        )

    def run(self, pair: Callable[[Any], Pair]) -> Any:
        """The reference's result, with `Value`s for its tensors. `pair` wraps any other object."""
        recorder, step, index = self.recorder, self.step, self.index
        self.leaves = self.leaves_to_watch()
        for value in self.inputs if self.op.custom else ():
            if value.reference.requires_grad:
                leaf = value.holder or value
                step.leaves[value.placed] = leaf.var if keeps_gradient(leaf.reference) else None
        if recorder.target.calls is not None:
            with running(None):
                step.counterpart = counterpart(
                    recorder.target.calls, step, *side(self.arguments, "reference")
                )
        states = [generator.get_state() for generator in self.generators if step.gradients is None]
        # An in-place op may change its argument's shape and strides, but not those of a detached alias.
        aliases = {v.placed: v.reference.detach() for v in self.inputs} if self.rule.undefined else {}
        result = _listed(self.call_reference())
        self.reference_returned = True
        if self.rule.undefined:
            self.undefined = blank_reference(self.rule, step, result, aliases)
        drawn = [generator.get_state() for generator in self.generators]
        if not all(map(torch.equal, states, drawn)):
            step.seed = zlib.crc32(b"".join(state.numpy().tobytes() for state in states))
        wrapped = self._note_reference(result, pair)
        before = {value: value.piece for value in self.inputs}
        if recorder.is_skipped(index, self.inputs):
            self.lose()
        else:
            if step.seed is not None:
                seed_generators(recorder.target, self.generators, step.seed)
            runnable = all(value.target is not None for value in self.inputs)
            ok = runnable and recorder.attempt(index, lambda: self.run_target(result)) is not FAILED
            if not ok:
                for value in (*self.new, *self.changed):
                    value.target = None
            if not recorder.agree(index, ok, always=step.seed is not None):
                self.lose()
            elif step.seed is not None:
                Sampler(self, before).check()
                self._snapshot()
        # The target may have drawn more on one rank than on another.
        for generator, state in zip(self.generators, drawn, strict=True):
            generator.set_state(state)
        recorder.end(index)
        return wrapped

    def demand_error(self, expectation: tuple[Any, str | None]) -> None:
        """The reference has raised, and so must the target."""
        recorder, index = self.recorder, self.index
        self.step.must_raise = expectation

        def try_target() -> None:
            try:
                self.call_target()
            except Exception as error:
                may_decline = expectation[0] is not NotImplementedError and message_of(error) is not None
                declined = may_decline and is_refusal(recorder.target, error, recorder.trace, index)
                if declined or not is_expected(error, expectation):
                    raise
            else:
                if recorder.holds(index):
                    recorder.note(index, "accepted", "the reference raised, but the target did not")

        if not recorder.is_skipped(index, self.inputs):
            runnable = all(value.target is not None for value in self.inputs)
            recorder.agree(index, runnable and recorder.attempt(index, try_target) is not FAILED, always=True)
        recorder.end(index)

    def lose(self) -> None:
        for value in (*self.new, *self.changed, *self.gradients.values()):
            value.lost, value.target = True, None

    def _blanked(self, path: str, tensor: Any) -> Any:
        recorder = self.recorder
        if self.rule.uninitialised:
            return zeros_like(recorder.target, tensor)
        if path not in self.undefined or self.rule.aliases or not recorder.holds(self.index):
            return tensor
        blank = blanked(recorder.target, tensor, self.undefined[path], recorder.link.rank)
        if tensor is self.made[path].target:
            self.made[path].target = blank
        return blank

    def _note_reference(self, result: Any, pair: Callable[[Any], Pair]) -> Any:
        recorder, step = self.recorder, self.step
        self._note_reference_gradients()
        self.changed = written(recorder.values, self.inputs, anywhere=not self.op.repeatable)
        step.memory = shared_memory(self.changed, self.inputs)
        # A write through a view goes wrong because of its base's layout, so that counts as an input too.
        recorder.trace.seen.inputs[self.index] += _described(
            [v for v in self.changed if v not in self.inputs]
        )
        first = len(recorder.values)
        floating = bool(self.inputs) and all(value.floating for value in self.inputs)
        wrapped: dict[int, Any] = {}
        for path, leaf in leaves(result):
            if isinstance(leaf, torch.Tensor):
                if self.rule.uninitialised:
                    leaf.data.zero_()
                value = recorder.by_reference.get(id(leaf))
                if value is None or value.reference is not leaf:
                    value = recorder.register(Value(leaf, recorder, floating=floating), step.placement)
                wrapped[id(leaf)] = self.made[path] = value
            elif is_number(leaf):
                recorder.trace.expected[self.index][SCALAR + path] = as_tensor(leaf)
            elif not isinstance(leaf, _PLAIN_DATA):
                wrapped[id(leaf)] = self.pairs[path] = pair(leaf)
                recorder.trace.expected[self.index] |= {
                    key: frozen(each) for key, each in tensors_within(leaf, path).items()
                }
        result = map_leaves(lambda leaf: wrapped.get(id(leaf), leaf), result)
        step.result = map_leaves(lambda leaf: leaf.var if isinstance(leaf, Value) else leaf, result)
        step.undefined = {self.made[path].placed: mask for path, mask in self.undefined.items()}
        step.changed = [value.placed for value in self.changed]
        for value in self.changed:
            value.floating &= floating
        self.new = [value for value in dict.fromkeys(self.made.values()) if value.placed.number >= first]
        step.differentiable = step.modes.grad and any(
            v.reference.requires_grad for v in (*self.new, *self.changed)
        )
        self._snapshot()
        return result

    def _snapshot(self) -> None:
        for value in (*self.new, *self.changed):
            self.recorder.trace.expected[self.index][value.key] = value.take_snapshot()

    def leaves_to_watch(self) -> list[Value]:
        """Those whose `.grad` the step may set. The user's code may run a backward pass of its own."""
        return [v for v in self.recorder.values if keeps_gradient(v.reference)] if self.op.custom else []

    def _note_reference_gradients(self) -> None:
        recorder = self.recorder
        for leaf in self.leaves:
            gradient = leaf.reference.grad
            value = recorder.by_reference.get(id(gradient))
            if gradient is not None and (
                value is None or self.step.gradients is not None or value.was_written()
            ):
                value = value or recorder.register(
                    Value(gradient, recorder), leaf.placement or self.step.placement
                )
                self.gradients[leaf] = value
                recorder.trace.expected[self.index][value.key] = value.take_snapshot()
        found = self.step.left_gradients if self.step.gradients is None else self.step.gradients
        found.update({leaf.placed: gradient.placed for leaf, gradient in self.gradients.items()})

    def _note_target_gradients(self) -> None:
        recorder, index = self.recorder, self.index
        for leaf in self.leaves:
            left = None if leaf.target is None else recorder.target.gradient(leaf.target)
            gradient = recorder.target.adopt(left, self.step.placement)
            if (value := self.gradients.get(leaf)) is not None:
                missing = gradient is None and leaf.target is not None
                if missing and self.step.counterpart and not value.reference.any():
                    with torch.no_grad():  # another framework may leave none where torch leaves zeros
                        gradient = zeros_like(recorder.target, leaf.target)
                value.target, value.piece = gradient, None
                if gradient is not None:
                    recorder.observe(index, value)
            elif (
                gradient is not None
                and leaf.reference.grad is None
                and recorder.holds(index)
                and recorder.read(gradient).local.any()
            ):
                message = "expected no gradient for a tensor, actual one that is not zero"
                recorder.note(
                    index, "gradient", message, blame=recorder.blame, witness={"key": f"{leaf.key}.grad"}
                )
        for value in recorder.values if self.gradients else ():
            alike = value.holder and value.reference.shape == value.holder.reference.shape  # unless `t_()`
            if alike and value.holder and value.holder in self.gradients and value.target is not None:
                # So that `x.reference.grad` and `x.target.grad` show it too.
                value.reference.grad = value.holder.reference.grad
                if isinstance(value.target, torch.Tensor):
                    value.target.grad = value.holder.target.grad

    def run_target(self, reference_result: Any) -> None:
        result = _listed(self.call_target())
        due, got = dict(leaves(reference_result)), dict(leaves(result))
        if due.keys() != got.keys():
            self._mismatch(
                "shape", f"expected a result like {_outline(reference_result)}, actual {_outline(result)}"
            )
        else:
            for path, leaf in got.items():
                self._note_leaf(path, due[path], leaf)
        self._note_target_gradients()
        self._note_changes()

    def _mismatch(self, kind: str, message: str) -> None:
        if self.recorder.holds(self.index):
            self.recorder.note(self.index, kind, message[:1000], witness={"key": RESULT})

    def _note_leaf(self, path: str, due: Any, leaf: Any) -> None:
        recorder, index, placement = self.recorder, self.index, self.step.placement
        if due is None and leaf is None:
            return
        tensor = recorder.target.adopt(leaf, placement)
        if path in self.pairs and leaf is not None and tensor is None:
            self.pairs[path].target = leaf
            for key, held in tensors_within(leaf, path).items() if recorder.holds(index) else ():
                if key in recorder.trace.expected[index]:
                    recorder.trace.seen.actual[index][key] = recorder.read(
                        recorder.target.adopt(held, placement)
                    )
        elif (value := self.made.get(path)) and tensor is not None:
            tensor = self._blanked(path, tensor)
            if value in self.new and value.target is None:
                value.target = tensor
                recorder.observe(index, value)
                if due.requires_grad and not recorder.target.requires_grad(tensor) and recorder.holds(index):
                    recorder.note(index, "detached", "the result does not require a gradient")
            elif tensor is not value.target and recorder.holds(index):
                recorder.trace.expected[index][RESULT + path] = frozen(due)
                recorder.trace.seen.actual[index][RESULT + path] = recorder.read(tensor)
            else:  # `requires_grad_` changes no element, but makes a leaf
                recorder.note_edges(index, value)
        elif is_number(due) and is_number(leaf):
            if recorder.holds(index):
                number = as_tensor(leaf)
                piece = Piece(number, tuple(number.shape), number.dtype, Layout.broadcast(placement))
                recorder.trace.seen.actual[index][SCALAR + path] = piece
        elif (
            value
            or tensor is not None
            or type(due) is not type(leaf)
            or (np.any(due != leaf) and not isinstance(due, torch.device))
        ):
            kind = "value" if self.step.gradients is None else "gradient"
            self._mismatch(kind, f"the result{path}: expected {_outline(due)}, actual {_outline(leaf)}")

    def _note_changes(self) -> None:
        """An argument is judged again only if the step changed it on either side."""
        recorder = self.recorder
        for value in self.changed:
            if value.target is not None:
                recorder.observe(self.index, value)
        rest = [value for value in dict.fromkeys(self.inputs) if value not in self.changed]
        for value in rest:
            if value in self._tapped and recorder.changed_on_target(
                replace(value, target=self._tapped[value])
            ):
                value.target = self._tapped[value]
        surprises = [value for value in rest if recorder.changed_on_target(value)]
        if self.changed or surprises or not self.op.repeatable:
            others = bystanders(
                recorder.values, [*self.inputs, *self.changed, *self.new, *self.gradients.values()]
            )
            viewers = [value for value in others if recorder.changed_on_target(value)]
            if viewers and self.changed and self.step.counterpart:
                raise NotImplementedError(_VIEWS)
            surprises += viewers
        for value in surprises:
            recorder.observe(self.index, value, on_all_ranks=False)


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
