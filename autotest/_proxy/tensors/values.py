"""The state behind a dual tensor."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from autotest._oracle.tensors.closeness import identical
from autotest._program.replay import copied, detached
from autotest._program.steps import Var
from autotest.placement import Placement
from autotest.targets.protocol import Piece

NO_CONTEXT = nullcontext()


@dataclass(eq=False)
class Value:
    """Both sides of one tensor. The `DualTensor` that the user holds is only a handle to it."""

    reference: torch.Tensor
    owner: object = None  # the recorder of the case that it belongs to
    name: str | None = None  # a drawn tensor's name among the choices; constants have none
    var: Var | None = None  # None until it gets a layout
    placement: Placement | None = None
    target: Any = None
    lost: bool = False  # all ranks know that the target has no such tensor
    floating: bool = False  # made of constants alone, so it may move to the placement of what it meets
    graphs_differ: bool = False  # only one of its sides requires a gradient
    hidden_leaf: "Value | None" = None  # where its gradient goes, if it is not a leaf itself
    laid_out_as: "Value | None" = None  # of a new tensor: what `to_global` last made of it
    snapshot: torch.Tensor | None = None  # both sides as they were when last judged
    piece: Piece | None = None
    version: int = 0
    handle: Callable[[], Any] = lambda: None  # a weak reference to the user's dual tensor

    @property
    def placed(self) -> Var:
        assert self.var is not None
        return self.var

    @property
    def key(self) -> str:
        assert self.var is not None
        return self.var.key

    @property
    def is_leaf(self) -> bool:
        return not self.reference.requires_grad or keeps_gradient(self.reference)

    def take_snapshot(self, copy: torch.Tensor | None = None) -> torch.Tensor:
        """`copy` is a frozen one that has just been made."""
        self.snapshot = frozen(self.reference) if copy is None else copy
        self.version = _version(self.reference)
        return self.snapshot

    def was_written(self) -> bool:
        """Since the snapshot. Neither sign is enough alone: `batch_norm` writes without counting it, and
        an in-place op that leaves the elements may still change the target's terms."""
        if self.snapshot is None:
            return False
        now = self.reference if self.reference.layout is torch.strided else frozen(self.reference)
        return _version(self.reference) != self.version or not identical(now, self.snapshot)


class Pair:
    """Any other object that exists on both sides, such as an instance of the user's own class."""

    reference: Any
    target: Any


def frozen(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of the elements as they are now."""
    tensor = detached(tensor)
    return tensor.clone() if tensor.layout is torch.strided else tensor.to_dense()


def address(tensor: torch.Tensor) -> int:
    """The address of the memory that the tensor lies in, or 0 if it has none."""
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else 0


def new_leaf(tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    with with_autograd():
        leaf = copied(detached(tensor if tensor.is_cpu else tensor.cpu())).requires_grad_(requires_grad)
    for name, setting in gradient_settings(tensor).items():
        setattr(leaf, name, setting)
    return leaf


def gradient_settings(tensor: torch.Tensor) -> dict[str, Any]:
    """The attributes that a copy of a leaf needs to get the same gradient, where they are not the default."""
    if keeps_gradient(tensor) and tensor.is_leaf and tensor.grad_dtype != tensor.dtype:
        return {"grad_dtype": tensor.grad_dtype}
    return {}


def with_autograd() -> AbstractContextManager[Any]:
    """A context that undoes `no_grad` and `inference_mode`."""
    is_on = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    return NO_CONTEXT if is_on else torch.inference_mode(False)  # which turns gradients on too


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def keeps_gradient(tensor: torch.Tensor) -> bool:
    try:
        return tensor.requires_grad and (tensor.is_leaf or tensor.retains_grad)
    except RuntimeError:  # a view taken under `no_grad`, whose base has changed since
        return False
