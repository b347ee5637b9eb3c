"""Plain torch on the run's device as the target: for bringing up an accelerator, without sharding."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from autotest._adapters.plain import script as plain_script
from autotest._core.world import world
from autotest._program.replay import copied
from autotest.placement import Layout, Placement
from autotest.targets.protocol import Piece


class _WithData(torch.autograd.Function):
    """A differentiable copy of a tensor that holds the given data."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return copied(data.to(tensor.device))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:  # type: ignore[override]
        return gradient, None


class PlainTarget:
    """The adapter for plain torch. `Target` describes each member."""

    name = "torch"
    script: ModuleType = plain_script
    shards = False

    def __init__(self) -> None:
        self._placements = WeakIdKeyDictionary()  # a plain tensor does not know which ranks judge it

    def _on(self, placement: Placement, tensor: torch.Tensor) -> torch.Tensor:
        self._placements[tensor] = placement
        return tensor

    def version(self) -> str:
        return torch.__version__.partition("+")[0]

    def prepare(self, placement: Placement) -> None:
        """There are no groups to make."""

    def place(self, piece: Piece, stride: Sequence[int], requires_grad: bool) -> torch.Tensor:
        placement = piece.layout.placement
        local = piece.local
        # A move to another device would resolve a conjugate view.
        local = local.conj().to(placement.type).conj().data if local.is_conj() else local.to(placement.type)
        return self._on(placement, local.requires_grad_(requires_grad))

    def copy(self, tensor: torch.Tensor, local: torch.Tensor | None = None) -> torch.Tensor:
        twin = _WithData.apply(tensor, tensor.detach() if local is None else local)
        return self._on(self._placements[tensor], twin)

    def redistribute(self, tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
        return self._on(layout.placement, tensor.to(layout.placement.type, copy=True))

    def traceable_move(self, layout: Layout) -> Callable[[torch.Tensor], torch.Tensor]:
        return torch.clone

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with self.allowing_constants():  # so that `torch.full` and its kin run on the device too
            return function(*args, **kwargs)

    def allowing_constants(self) -> AbstractContextManager[Any]:
        return nullcontext() if world.device == "cpu" else torch.device(world.device)

    def adopt(self, result: Any, placement: Placement) -> torch.Tensor | None:
        if not isinstance(result, torch.Tensor):
            return None
        return result if result in self._placements else self._on(placement, result.to(placement.type))

    def read(self, tensor: torch.Tensor) -> Piece:
        local = tensor.detach().cpu().to_dense()
        return Piece(local, tuple(tensor.shape), tensor.dtype, Layout.broadcast(self._placements[tensor]))

    def refuses(self, error: Exception) -> bool:
        """torch raises this for an op or a dtype that the device has no kernel for."""
        return isinstance(error, NotImplementedError)
