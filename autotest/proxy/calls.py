"""One step: call the reference, call the target, and note everything that either returned or changed."""

import re
import zlib
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from autotest.findings import Input
from autotest.oracle.reruns import NUMBERS
from autotest.oracle.rules import rule_for
from autotest.oracle.trace import RESULT, SCALAR, as_tensor
from autotest.placement import Layout, Placement
from autotest.program.steps import Call, Modes, Op, Span
from autotest.program.tree import leaves, map_leaves
from autotest.proxy.recorder import FAILED, Recorder, describe
from autotest.proxy.running import running
from autotest.proxy.sampling import Sampler, seed_generators
from autotest.proxy.values import Pair, Value, address, frozen
from autotest.targets.protocol import Piece

_PLAIN_DATA = (str, bytes, type(None), range, torch.dtype, torch.device, torch.layout, type(NotImplemented))


def side(node: Any, name: str) -> Any:
    """`node` with each dual object replaced by its "reference" or its "target"."""
    return map_leaves(lambda leaf: getattr(leaf, name) if isinstance(leaf, Value | Pair) else leaf, node)


def is_expected(error: BaseException, expectation: tuple[Any, str | None]) -> bool:
    kind, pattern = expectation
    return isinstance(error, kind) and (pattern is None or re.search(pattern, str(error)) is not None)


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
        self.reference_returned = False

    def _stand_in(self, leaf: Any) -> Any:
        if isinstance(leaf, Value):
            self.inputs.append(leaf)
            return leaf.var
        if isinstance(leaf, torch.Generator):
            self.generators.append(leaf)
        return leaf

    def call_reference(self) -> Any:
        args, kwargs = side(self.arguments, "reference")
        with running(None):
            return self.op.reference(*args, **kwargs)

    def call_target(self, arguments: Any = None) -> Any:
        args, kwargs = arguments or side(self.arguments, "target")
        target, cast = self.recorder.target, self.step.modes.autocast
        on_gpu = cast is not None and self.step.placement.type != "cpu"
        with (
            target.allowing_constants() if self.op.custom else nullcontext(),
            torch.autocast(self.step.placement.type, cast) if on_gpu else nullcontext(),
        ):
            return target.call(self.op.target, args, kwargs)

    def run(self, pair: Callable[[Any], Pair]) -> Any:
        """The reference's result, with `Value`s for its tensors. `pair` wraps any other object."""
        recorder, step, index = self.recorder, self.step, self.index
        states = [generator.get_state() for generator in self.generators]
        result = self.call_reference()
        self.reference_returned = True
        drawn = [generator.get_state() for generator in self.generators]
        if step.gradients is None and not all(map(torch.equal, states, drawn)):
            step.seed = zlib.crc32(b"".join(state.numpy().tobytes() for state in states))
        wrapped = self._note_reference(result, pair)
        before = {value: value.piece for value in self.inputs}
        if recorder.is_skipped(index, self.inputs):
            self.lose()
        else:
            if step.seed is not None:
                seed_generators(self.generators, step.seed)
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
                if not is_expected(error, expectation):
                    raise
            else:
                if recorder.holds(index):
                    recorder.note(index, "accepted", "the reference raised, but the target did not")

        if not recorder.is_skipped(index, self.inputs):
            runnable = all(value.target is not None for value in self.inputs)
            recorder.agree(index, runnable and recorder.attempt(index, try_target) is not FAILED, always=True)
        recorder.end(index)

    def lose(self) -> None:
        for value in (*self.new, *self.changed):
            value.lost, value.target = True, None

    def _note_reference(self, result: Any, pair: Callable[[Any], Pair]) -> Any:
        recorder, step = self.recorder, self.step
        first = len(recorder.values)
        self.changed = self._changed_on_reference()
        # A write through a view goes wrong because of its base's layout, so that counts as an input too.
        recorder.trace.seen.inputs[self.index] += _described(
            [v for v in self.changed if v not in self.inputs]
        )
        floating = bool(self.inputs) and all(value.floating for value in self.inputs)
        wrapped: dict[int, Any] = {}
        for path, leaf in leaves(result):
            if isinstance(leaf, torch.Tensor):
                if rule_for(self.op.name).uninitialised:
                    leaf.data.zero_()
                value = recorder.by_reference.get(id(leaf))
                if value is None or value.reference is not leaf:
                    value = recorder.register(Value(leaf, recorder, floating=floating), step.placement)
                wrapped[id(leaf)] = self.made[path] = value
            elif isinstance(leaf, NUMBERS):
                recorder.trace.expected[self.index][SCALAR + path] = as_tensor(leaf)
            elif not isinstance(leaf, _PLAIN_DATA):
                wrapped[id(leaf)] = self.pairs[path] = pair(leaf)
        result = map_leaves(lambda leaf: wrapped.get(id(leaf), leaf), result)
        step.result = map_leaves(lambda leaf: leaf.var if isinstance(leaf, Value) else leaf, result)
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

    def _candidates(self) -> list[Value]:
        """The tensors besides the arguments that the user could still see change."""
        return [
            v
            for v in self.recorder.values
            if v.snapshot is not None and v not in self.inputs and v.handle() is not None
        ]

    def _changed_on_reference(self) -> list[Value]:
        watched = self.inputs if self.op.repeatable else self.inputs + self._candidates()
        changed = [value for value in dict.fromkeys(watched) if value.was_written()]
        if blocks := {address(value.reference) for value in changed} - {0}:
            others = [value for value in self._candidates() if value not in changed]
            changed += [value for value in others if address(value.reference) in blocks]
            sharing = [value for value in (*changed, *self.inputs) if address(value.reference) in blocks]
            for value in sharing:
                tensor = value.reference
                mates = [each.reference for each in sharing if address(each.reference) == address(tensor)]
                if len({id(mate) for mate in mates}) > 1 and all(
                    mate.dtype == tensor.dtype for mate in mates
                ):
                    length = tensor.untyped_storage().nbytes() // tensor.element_size()
                    span = Span(
                        address(tensor),
                        length,
                        tuple(tensor.shape),
                        tensor.stride(),
                        int(tensor.storage_offset()),
                    )
                    self.step.memory[value.placed] = span
        return changed

    def run_target(self, reference_result: Any) -> None:
        result = self.call_target()
        due, got = dict(leaves(reference_result)), dict(leaves(result))
        if due.keys() != got.keys():
            self._mismatch(
                "shape", f"expected a result like {_outline(reference_result)}, actual {_outline(result)}"
            )
        else:
            for path, leaf in got.items():
                self._note_leaf(path, due[path], leaf)
        self._note_changes()

    def _mismatch(self, kind: str, message: str) -> None:
        if self.recorder.holds(self.index):
            self.recorder.note(self.index, kind, message[:1000], witness={"key": RESULT})

    def _note_leaf(self, path: str, due: Any, leaf: Any) -> None:
        recorder, index, placement = self.recorder, self.index, self.step.placement
        tensor = recorder.target.adopt(leaf, placement)
        if path in self.pairs:
            self.pairs[path].target = leaf
        elif (value := self.made.get(path)) and tensor is not None:
            if rule_for(self.op.name).uninitialised:
                tensor = recorder.target.copy(tensor, torch.zeros_like(recorder.target.read(tensor).local))
            if value in self.new and value.target is None:
                value.target = tensor
                recorder.observe(index, value)
                if due.requires_grad and not tensor.requires_grad and recorder.holds(index):
                    recorder.note(index, "detached", "the result does not require a gradient")
            elif tensor is not value.target and recorder.holds(index):
                recorder.trace.expected[index][RESULT + path] = frozen(due)
                recorder.trace.seen.actual[index][RESULT + path] = recorder.read(tensor)
        elif isinstance(due, NUMBERS) and isinstance(leaf, NUMBERS):
            if recorder.holds(index):
                number = as_tensor(leaf)
                piece = Piece(number, tuple(number.shape), number.dtype, Layout.broadcast(placement))
                recorder.trace.seen.actual[index][SCALAR + path] = piece
        elif (
            value
            or tensor is not None
            or type(due) is not type(leaf)
            or (due != leaf and not isinstance(due, torch.device))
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
        surprises = [value for value in rest if recorder.changed_on_target(value)]
        if self.changed or surprises or not self.op.repeatable:
            others = [v for v in self._candidates() if v not in self.changed and v not in self.new]
            surprises += [value for value in others if recorder.changed_on_target(value)]
        for value in surprises:
            recorder.observe(self.index, value, on_all_ranks=False)


def _described(values: list[Value]) -> list[Input]:
    return [
        describe(value.piece.shape, value.piece.dtype, value.piece.layout) for value in values if value.piece
    ]


def _outline(node: Any) -> str:
    def brief(leaf: Any) -> Any:
        return f"tensor{tuple(leaf.shape)}" if isinstance(leaf, torch.Tensor) else leaf

    return repr(map_leaves(brief, node))
