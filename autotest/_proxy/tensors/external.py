"""Tensors that enter a case from outside. They enter as copies, so no case changes how the next starts."""

import torch

from autotest._oracle.tensors.closeness import identical
from autotest._proxy.tensors.running import UsageError
from autotest._proxy.tensors.tensor import DualTensor, dual_copy
from autotest._proxy.tensors.values import Value, new_leaf


class ExternalTensors:
    """The plain tensors, and the dual ones of other cases, that one case has used."""

    def __init__(self, owner: object) -> None:
        self._owner = owner
        # By id: a plain tensor, its elements when it came, and its dual.
        self._plain: dict[int, tuple[torch.Tensor, torch.Tensor, DualTensor]] = {}
        self._dual: list[tuple[DualTensor, Value]] = []
        self._converted: list[tuple[torch.Tensor, type, dict[str, object]]] = []

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._plain

    def _copy(self, tensor: torch.Tensor) -> Value:
        return Value(new_leaf(tensor, tensor.requires_grad), self._owner)

    def adopt(self, tensor: torch.Tensor) -> Value:
        if type(tensor).__name__ == "DTensor":
            raise UsageError("a DTensor has no reference side; use to_global, or make it inside dual()")
        if tensor not in self or not identical(tensor.detach(), self._plain[id(tensor)][1]):
            self._plain[id(tensor)] = tensor, tensor.detach().clone(), dual_copy(tensor, self._owner)
        return self._plain[id(tensor)][2]._state

    def borrow(self, tensor: DualTensor) -> None:
        """A dual tensor of another case, or of none."""
        self._dual.append((tensor, tensor._state))
        tensor._bind(self._copy(tensor._state.reference))

    def written(self, values: list[Value]) -> None:
        """Library code fills plain tensors, as in `out[i] = x`. From then on such a tensor is dual itself."""
        for tensor, _, dual in self._plain.values() if values else ():
            if dual._state in values and not isinstance(tensor, DualTensor):
                self._converted.append((tensor, type(tensor), dict(vars(tensor))))
                vars(tensor).update(_state=dual._state, _is_param=isinstance(tensor, torch.nn.Parameter))
                tensor.__class__ = DualTensor

    def leave(self) -> None:
        for handle, value in reversed(self._dual):
            handle._bind(value)
        for tensor, kind, attributes in self._converted:
            tensor.__class__, tensor.__dict__ = kind, attributes
