"""The kernels that the reference ran in calls that cannot be run again, because they keep state.

Replaying the kernels repeats such a call all the same. Whatever tensor a kernel read and no kernel made
is an *operand* of the tape, be it an argument of the call or a part of the hidden state.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from autotest._core.objects.tree import leaves_of_type, map_leaves
from autotest._program.replay import copied


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor on the tape."""

    number: int


@dataclass(frozen=True)
class _Kernel:
    """One recorded ATen call, with a `Slot` for each tensor."""

    function: Any
    arguments: Any
    results: list[Slot]


def _place(tensor: torch.Tensor) -> Hashable:
    """The same for all aliases, such as the one that autograd unpacks from what it has saved."""
    if tensor.layout is not torch.strided or not tensor.numel():
        return id(tensor)
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class Tape(TorchDispatchMode):
    """Records the ATen calls that are made under it, and replays them on other operands."""

    supports_higher_order_operators = True  # such as `torch.cond`, which counts as one kernel

    def __init__(self) -> None:
        super().__init__()
        self.operands: dict[Slot, torch.Tensor] = {}
        self.ends: dict[int, tuple[int, int]] = {}  # by step, how many kernels and slots there were after it
        self._kernels: list[_Kernel] = []
        self._slots: dict[Hashable, Slot] = {}
        self._tensors: list[torch.Tensor] = []  # by slot; holding them keeps their addresses taken
        self._versions: list[int] = []

    @contextmanager
    def recording(self, step: int, arguments: Iterable[torch.Tensor]) -> Iterator[None]:
        """The step's `arguments` become operands, so that a replay can take the target's own for them."""
        stale = {Slot(at) for at, was in enumerate(self._versions) if _version(self._tensors[at]) != was}
        fresh = set(map(_place, arguments))
        self._slots = {at: slot for at, slot in self._slots.items() if slot not in stale and at not in fresh}
        try:
            with self:
                yield
        finally:
            self.ends[step] = len(self._kernels), len(self._tensors)
            self._versions = list(map(_version, self._tensors))

    def _new_slot(self, tensor: torch.Tensor) -> Slot:
        self._tensors.append(tensor)
        slot = self._slots[_place(tensor)] = Slot(len(self._tensors) - 1)
        return slot

    def _stand_in(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if (slot := self._slots.get(_place(leaf))) is None:
            slot = self._new_slot(leaf)
            self.operands[slot] = copied(leaf.detach())
        return slot

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = map_leaves(self._stand_in, (args, kwargs or {}))
        result = func(*args, **(kwargs or {}))
        tensors = leaves_of_type(torch.Tensor, result)
        # What a kernel has drawn is an operand of later ones.
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            for tensor in tensors:
                self._slots.pop(_place(tensor), None)
        elif tensors or (hasattr(func, "_schema") and func._schema.is_mutable):
            self._kernels.append(_Kernel(func, arguments, list(map(self._new_slot, tensors))))
        return result

    def operands_of(self, step: int) -> dict[Slot, torch.Tensor]:
        return {slot: operand for slot, operand in self.operands.items() if slot.number < self.ends[step][1]}

    def replay(self, step: int, operands: Mapping[Any, torch.Tensor]) -> dict[Slot, torch.Tensor]:
        """Every tensor as it stands after that step."""
        tensors = {
            slot: torch.empty_like(self.operands[slot], dtype=operand.dtype).copy_(operand)
            for slot, operand in operands.items()
        }
        for kernel in self._kernels[: self.ends[step][0]]:
            args, kwargs = map_leaves(lambda x: tensors[x] if isinstance(x, Slot) else x, kernel.arguments)
            results = leaves_of_type(torch.Tensor, kernel.function(*args, **kwargs))
            tensors.update(zip(kernel.results, results, strict=True))
        return tensors
