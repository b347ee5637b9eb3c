"""One run of a test's body: which tensors it has, where they get their layouts, and how it ends."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from autotest._catalog.names import op_name
from autotest._draw.choices import Choices
from autotest._draw.generators import NOTHING, resolve
from autotest._draw.layouts import (
    as_sbp,
    checked_layout,
    checked_placement,
    draw_layout,
    draw_placement,
    is_plain,
    placements,
)
from autotest._draw.values import value_rng
from autotest._program.modules import WithModules
from autotest._program.steps import TO_GLOBAL, Op, Redistribution
from autotest._program.tree import map_leaves
from autotest._proxy.arguments import resolved
from autotest._proxy.backward import BACKWARD, BackwardCall
from autotest._proxy.calls import DualCall
from autotest._proxy.custom_calls import CustomCall
from autotest._proxy.error_parity import demand_error
from autotest._proxy.errors import is_expected
from autotest._proxy.external_tensors import ExternalTensors
from autotest._proxy.given import Given
from autotest._proxy.iterators import Iterators
from autotest._proxy.numpy_calls import CustomNumpyCall, NumpyCall
from autotest._proxy.placing import place
from autotest._proxy.recorder import Recorder, describe
from autotest._proxy.running import Stop, UsageError
from autotest._proxy.tensor import DualTensor
from autotest._proxy.values import Pair, Value, new_leaf
from autotest._world import world
from autotest.placement import Layout, Placement, members, mesh_shape
from autotest.sbp import Sbp
from autotest.targets.protocol import as_used, holdable, shards


class Case:
    def __init__(
        self, recorder: Recorder, choices: Choices, *, explicit: bool, include_complex: bool = False
    ) -> None:
        self.recorder, self.choices = recorder, choices
        self.explicit = explicit  # under @globaltest, a tensor that is given no layout is broadcast
        self.include_complex = include_complex
        self.layouts: dict[str, int] = {}
        self.rejection: BaseException | None = None  # the last error that came from the reference
        self.expectation: tuple[Any, str | None] | None = None  # inside `raises`
        self.check_errors = False
        self.reference = "torch"
        self.outsider_at: int | None = None  # the steps so far, when the body last saw what it does not hold
        self.compared = False
        self.models: list[dict[str, Any]] = []  # the tables of `check_model`
        self._placement: Placement | None = None
        self.external = ExternalTensors(recorder)
        self.iterators = Iterators()
        self.undo = ExitStack()  # what dual calls have changed in the body's objects, which may be fixtures
        self.uncalled: dict[int, str] = {}  # by id: callables that the user's code returned, until their call
        self._not_compared: dict[str, None] = {}

    def close(self) -> None:
        self.recorder.target.end_case()
        self.undo.close()
        self.external.leave()

    def new_tensor(self, reference: torch.Tensor, name: str | None = None) -> DualTensor:
        """A dual tensor that has no layout yet. A drawn one has a `name`; any other is a constant."""
        return DualTensor(Value(reference, self.recorder, name))

    def handle(self, value: Value) -> DualTensor:
        handle = value.handle()
        return handle if handle is not None and handle._state is value else DualTensor(value)

    def value_of(self, tensor: torch.Tensor) -> Value:
        if not isinstance(tensor, DualTensor):
            own = self.recorder.by_reference.get(id(tensor))
            return own if own and own.reference is tensor else self.external.adopt(tensor)
        outside = tensor._state
        if outside.owner is not self.recorder:
            self.external.borrow(tensor)
            if outside.piece and not (outside.floating or outside.lost) and is_plain(outside.piece.layout):
                self.lay_out(tensor._state, outside.piece.layout.placement, outside.piece.layout.sbp)
        return tensor._state

    def in_use(self, tensor: torch.Tensor) -> Value:
        """A new tensor that `to_global` gave a layout is, when used, the tensor in that layout."""
        value = self.value_of(tensor)
        return value.laid_out_as or value

    def laid_out(self, tensor: torch.Tensor) -> Value:
        value = self.in_use(tensor)
        self._meet([value])
        return value

    def peek(self, tensor: torch.Tensor) -> Value:
        """For a body that looks at the target's side."""
        value = self.laid_out(tensor)
        self.compared = True
        if value.placement and self.recorder.link.rank not in members(value.placement):
            self.outsider_at = len(self.recorder.trace.program)
        if value.target is None:
            raise Stop
        return value

    def placement(self) -> Placement:
        """The last one that the body named, or else a drawn one."""
        if self._placement is None:
            everyone = placements(world.size, world.device)[0]
            self._placement = everyone if self.explicit else draw_placement(self.choices)
        return self._placement

    def lay_out(self, value: Value, placement: Placement, sbp: tuple[Sbp, ...] | None) -> None:
        """Build a layout directly. One that has a layout already starts again from its present elements."""
        name = value.name or self.choices.name("constant")
        if sbp is None:
            target = self.recorder.target
            layout = draw_layout(self.choices, name, placement, value.reference, target.partials)
            layout = holdable(target, layout, value.reference.shape)
        else:
            layout = checked_layout(placement, sbp, value.reference)
        if value.var is not None:
            self.recorder.retire(value)
        layout = as_used(self.recorder.target, layout)
        for key in describe(tuple(value.reference.shape), value.reference.dtype, layout).classes:
            self.layouts[key] = self.layouts.get(key, 0) + 1
        place(
            self.recorder, value, layout, value_rng(self.choices, f"{name}.terms") if layout.pending else None
        )

    def _meet(self, values: Sequence[Value]) -> Placement:
        """Give each tensor a layout, on the placement of those that have one."""
        settled = [value for value in values if value.placement and not (value.floating and value.is_leaf)]
        settled.sort(key=lambda value: value.floating)
        placement = (settled[0].placement if settled else None) or self.placement()
        for value in values:
            if value.var is None or (value not in settled and value.placement != placement):
                constant = value.name is None
                self.lay_out(
                    value, placement, Layout.broadcast(placement).sbp if constant or self.explicit else None
                )
                value.floating = constant
        return placement

    def requested_layout(
        self, placement: Any, sbp: Any, current: Placement | None = None
    ) -> tuple[Placement, tuple[Sbp, ...] | None]:
        """The arguments of `to_global`, checked, and with the placement filled in."""
        placement, sbp = (None if each is NOTHING else each for each in resolve((placement, sbp)))
        given = None if sbp is None else as_sbp(sbp)
        if placement is not None:
            self._placement = checked_placement(placement)
            if self._placement.type == "cuda" and world.device != "cuda":
                raise UsageError(f"placement={placement!r} needs a run with --autotest-device=cuda")
        elif current is None and self._placement is None and given and (len(given) > 1 or not self.explicit):
            self._placement = draw_placement(self.choices, axes=len(given))
        chosen = placement or current or self.placement()
        if given and not isinstance(sbp, list | tuple):
            given *= len(mesh_shape(chosen))  # one value stands for every axis
        return chosen, given

    def to_global(self, tensor: DualTensor, placement: Any, sbp: Any) -> DualTensor:
        value = self.value_of(tensor)
        reference = value.reference
        direct = value.var is None or (value.floating and not reference.requires_grad)
        placement, given = self.requested_layout(placement, sbp, None if direct else value.placement)
        self.compared = True
        if direct:
            name = (
                f"{value.name}.{self.choices.name('copy')}"
                if value.laid_out_as and value.name
                else value.name
            )
            twin = self.new_tensor(new_leaf(reference, reference.requires_grad), name)
            self.lay_out(twin._state, placement, given)
            if value.var is None:
                value.laid_out_as = twin._state
            return twin
        if given is None:
            layout = draw_layout(
                self.choices, self.choices.name("move"), placement, reference, partials=(), aimed=False
            )
        else:
            layout = checked_layout(placement, given, reference)
        if not shards(self.recorder.target):  # every rank has it already, so nothing moves
            placement = value.placement or placement
            layout = Layout.broadcast(placement)
        self.recorder.prepare(placement)
        if value.floating and reference.is_leaf:
            self.lay_out(value, placement, Layout.broadcast(placement).sbp)
        move = Op(
            TO_GLOBAL, Redistribution(layout), lambda each: self.recorder.target.redistribute(each, layout)
        )
        moved = self.call(move, (tensor,), {})
        moved._state.floating = False
        return moved

    def call_torch(
        self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], name: str | None = None
    ) -> Any:
        args, kwargs = resolved(function, args, kwargs)
        kwargs = {key: each for key, each in kwargs.items() if key not in ("device", "pin_memory")}
        if function is torch.autograd.backward:
            if kwargs.get("inputs") is not None:
                kwargs["inputs"] = map_leaves(lambda x: self.laid_out(x).hidden_leaf or x, kwargs["inputs"])
            return self.call(BACKWARD, args, kwargs)
        return self.call(Op(name or op_name(function), function, function), args, kwargs)

    def call(self, op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        """Make one step, on both sides."""
        if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
            raise UsageError("an autograd.Function got dual tensors; call it as dual(TheFunction.apply)(...)")
        call = self._custom_call(op, args, kwargs) if op.custom else self._torch_call(op, args, kwargs)
        try:
            result = call.run()
        except UsageError:
            raise
        except Exception as error:
            if call.reference_returned:
                raise
            self.rejection = error
            demanded = self.expectation or ((Exception, None) if self.check_errors else None)
            if demanded and is_expected(error, demanded):
                self.compared = True
                demand_error(call, demanded)
            else:
                self.recorder.trace.skipped.add(call.index)
                self.recorder.end(call.index)
            raise
        self.external.written(call.changed)
        self.compared = True
        if op.custom:
            return result
        return map_leaves(lambda leaf: self.handle(leaf) if isinstance(leaf, Value) else leaf, result)

    def _torch_call(self, op: Op, args: Any, kwargs: dict[str, Any]) -> DualCall:
        values: list[Value] = []

        def convert(leaf: Any) -> Any:
            nonlocal op
            if isinstance(leaf, torch.Tensor | Value):
                leaf = leaf if isinstance(leaf, Value) else self.in_use(leaf)
                values.append(leaf)
            elif isinstance(leaf, Pair):
                op = replace(op, repeatable=False)
            return leaf

        args, kwargs = map_leaves(convert, (tuple(args), kwargs))
        placement = self._meet(values)
        self.recorder.prepare(placement)
        kind: type[DualCall] = NumpyCall if self.reference == "numpy" and op.name != TO_GLOBAL else DualCall
        kind = BackwardCall if op is BACKWARD or op.reference is torch.autograd.grad else kind
        return kind(self.recorder, op, args, kwargs, placement)

    def _custom_call(self, op: Op, args: Any, kwargs: dict[str, Any]) -> DualCall:
        given = Given(self, args, kwargs)
        if given.pairs:
            op = replace(op, repeatable=False)
        if given.has_modules:
            op = replace(op, reference=WithModules(op.reference), target=WithModules(op.target))
        placement = self._meet(list(given.tensors))
        self.recorder.prepare(placement)
        return (CustomNumpyCall if self.reference == "numpy" else CustomCall)(self, op, given, placement)

    def not_compared(self, what: str) -> None:
        self._not_compared[what] = None

    @property
    def left_out(self) -> list[str]:
        """What dual calls have returned or changed, and the case could not compare."""
        return list(dict.fromkeys([*self._not_compared, *self.uncalled.values()]))

    @contextmanager
    def rejecting(self) -> Iterator[None]:
        """Around torch's own Python code, such as a module's checks: its errors are the reference's."""
        try:
            yield
        except UsageError:
            raise
        except Exception as error:
            self.rejection = error
            raise
