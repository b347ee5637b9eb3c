"""One run of a test's body, whose dual calls each become a step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

import torch

from autotest._catalog.names import op_name
from autotest._core.objects.modules import WithModules
from autotest._core.objects.tree import map_leaves
from autotest._draw.choices import Choices
from autotest._draw.layouts import checked_layout, draw_layout, without_stripes
from autotest._program.steps import TO_GLOBAL, Op, Redistribution
from autotest._proxy.calls.backward import BACKWARD, BackwardCall
from autotest._proxy.calls.dual_call import DualCall
from autotest._proxy.calls.error_parity import demand_error
from autotest._proxy.calls.scope import Scope
from autotest._proxy.calls.sides import REFERENCES, TorchReference
from autotest._proxy.calls.torch_calls import TorchCall
from autotest._proxy.target.errors import is_expected
from autotest._proxy.target.recorder import Recorder
from autotest._proxy.tensors.arguments import resolved
from autotest._proxy.tensors.running import UsageError, dispatcher, required_dispatcher
from autotest._proxy.tensors.tensor import DualTensor
from autotest._proxy.tensors.values import Pair, Value, new_leaf
from autotest._proxy.user_code.call import CustomCall
from autotest._proxy.user_code.given import Given
from autotest.placement import Layout


class Case(Scope):
    """One run of a test's body on this rank. Dual tensors and objects send their calls to it."""

    include_complex = False  # these three are the decorator's options of the same names
    check_errors = False
    reference = "torch"

    def __init__(self, recorder: Recorder, choices: Choices, explicit: bool) -> None:
        super().__init__(recorder, choices, explicit)
        self.rejection: BaseException | None = None  # the last error that came from the reference
        self.expectation: tuple[Any, str | None] | None = None  # inside `raises`
        self.models: list[dict[str, Any]] = []  # the tables of `check_model`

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
            layout = layout if self.recorder.target.stripes else without_stripes(layout)
        else:
            layout = checked_layout(placement, given, reference)
            if (
                self.recorder.target.shards
                and not self.recorder.target.stripes
                and layout != without_stripes(layout)
            ):
                raise UsageError(
                    f"sbp={list(given)}: the target {self.recorder.target.name} has no striped splits"
                )
        if not self.recorder.target.shards:  # every rank has it already, so nothing moves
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
        kwargs = {key: value for key, value in kwargs.items() if key not in ("device", "pin_memory")}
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
        if op is BACKWARD or op.reference is torch.autograd.grad:
            return BackwardCall(self.recorder, op, args, kwargs, placement)
        reference = TorchReference() if op.name == TO_GLOBAL else REFERENCES[self.reference]
        return TorchCall(self.recorder, op, args, kwargs, placement, reference)

    def _custom_call(self, op: Op, args: Any, kwargs: dict[str, Any]) -> DualCall:
        given = Given(self, args, kwargs)
        if given.pairs:
            op = replace(op, repeatable=False)
        if given.has_modules:
            op = replace(op, reference=WithModules(op.reference), target=WithModules(op.target))
        placement = self._meet(list(given.tensors))
        self.recorder.prepare(placement)
        return CustomCall(self, op, given, placement, REFERENCES[self.reference])

    @contextmanager
    def rejecting(self) -> Iterator[None]:
        """A context for torch's own Python code, such as a module's checks. Its errors reject the case."""
        try:
            yield
        except UsageError:
            raise
        except Exception as error:
            self.rejection = error
            raise


def running_case() -> Case | None:
    return cast("Case | None", dispatcher())


def required_case(what: str) -> Case:
    """The running case. Without one, the error says that `what` needs it."""
    return cast(Case, required_dispatcher(what))
