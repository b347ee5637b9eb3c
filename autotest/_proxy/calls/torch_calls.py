"""A step that calls one of torch's own functions, which take and return nests of tensors and plain data."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from autotest._core.objects.tree import leaves, map_leaves
from autotest._core.stack import ShortStackTraces
from autotest._oracle.tensors.results import RESULT, SCALAR, as_tensor, is_number
from autotest._program.device_arguments import for_device
from autotest._program.steps import Call, Modes, Op
from autotest._proxy.calls.dual_call import DualCall, listed
from autotest._proxy.calls.objects import DualObject
from autotest._proxy.calls.requires_grad import compare_requires_grad
from autotest._proxy.calls.sides import Side, target_autocast
from autotest._proxy.target.recorder import Recorder
from autotest._proxy.tensors.values import Pair, Value, frozen
from autotest.placement import Placement

_PLAIN_DATA = (
    *(str, bytes, int, set, frozenset, range, type(None), type(NotImplemented)),
    *(np.ndarray, np.generic, torch.dtype, torch.device, torch.layout),
)


class TorchCall(DualCall):
    """A call of one of torch's own functions. `args` and `kwargs` hold `Value`s that have their layouts."""

    def __init__(
        self, recorder: Recorder, op: Op, args: Any, kwargs: Any, placement: Placement, reference: Side
    ) -> None:
        self.arguments, inputs, generators = (args, kwargs), list[Value](), list[torch.Generator]()

        def stand_in(leaf: Any) -> Any:
            if isinstance(leaf, Value):
                inputs.append(leaf)
                return leaf.var
            if isinstance(leaf, torch.Generator):
                generators.append(leaf)
            return leaf

        args, kwargs = map_leaves(stand_in, self.arguments)
        super().__init__(recorder, Call(op, args, kwargs, placement, Modes.now()), inputs, reference)
        self.generators += generators

    def reference_arguments(self) -> Any:
        return map_leaves(lambda x: x.reference if isinstance(x, (Value, Pair)) else x, self.arguments)

    def call_target(self, operands: Callable[[Value], Any] | None = None) -> Any:
        tensor = operands or self.target_side.operands(self)
        args, kwargs = map_leaves(
            lambda x: tensor(x) if isinstance(x, Value) else x.target if isinstance(x, Pair) else x,
            self.arguments,
        )
        args, kwargs = for_device(self.step, (args, kwargs))
        with target_autocast(self), ShortStackTraces():
            return self.target_side.run(self, args, kwargs)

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
        self.amend(result=map_leaves(lambda leaf: leaf.var if isinstance(leaf, Value) else leaf, result))
        return result

    def run_target(self, reference_result: Any) -> None:
        result = listed(self.call_target())
        due, got = dict(leaves(reference_result)), dict(leaves(result))
        if due.keys() != got.keys():
            self.note_mismatch(
                "shape", f"expected a result like {_outline(reference_result)}, actual {_outline(result)}"
            )
        else:
            for path, leaf in got.items():
                self._note_leaf(path, due[path], leaf)
        self.note_side_effects()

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
            tensor = self.with_zeros(path, tensor)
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


def _outline(node: Any) -> str:
    def brief(leaf: Any) -> Any:
        return f"tensor{tuple(leaf.shape)}" if isinstance(leaf, torch.Tensor) else leaf

    return repr(map_leaves(brief, node))
