"""PaddlePaddle on the CPU as the target: plain tensors on one rank, and `DistTensor`s on several."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

import paddle
import torch
import torch.distributed as dist
from paddle.distributed import Partial, ProcessMesh, ReduceType, Replicate, Shard

from autotest import sbp
from autotest._adapters.paddle import script as paddle_script
from autotest._adapters.paddle.calls import CALLS
from autotest._adapters.paddle.ranks import start_groups
from autotest._adapters.paddle.script import from_local, local_of, torch_dtype, writable
from autotest._core.objects.tree import leaves
from autotest.placement import Layout, Placement, members
from autotest.sbp import Sbp
from autotest.targets.mapping import CallMap
from autotest.targets.protocol import Piece, Target

_DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
)
_REDUCTIONS = {
    "sum": ReduceType.kRedSum,
    "avg": ReduceType.kRedAvg,
    "max": ReduceType.kRedMax,
    "min": ReduceType.kRedMin,
}
# What Paddle calls the reductions that its ops leave pending. On booleans, any is max and all is min.
_PENDING = {kind: name for name, kind in _REDUCTIONS.items()} | {
    ReduceType.kRedProd: "product",
    ReduceType.kRedAny: "max",
    ReduceType.kRedAll: "min",
}
# Besides `NotImplementedError`, these are the messages by which Paddle declines.
_REFUSALS = re.compile(
    "|".join(
        (
            r"is not implemented for (data )?type",
            r"The kernel (with key .* of kernel )?`\w+` is not registered",
            "Type promotion only support",
            "Can not reshard from in_dist_attr",
            "Unsupported reduce type",
            "only support local shape dim is divisible",
            "SPMDRule Receive Unsupported",
            r"The data type of '\w+' in \w+ must be",
        )
    )
)


def _to_paddle(each: Sbp) -> Any:
    if each.kind == "split":
        return Shard(each.dim)
    return Partial(_REDUCTIONS[each.reduction]) if each.kind == "partial" else Replicate()


def _from_paddle(placement: Any) -> Sbp:
    if placement.is_shard():
        return Sbp("split", placement.get_dim(), stripes=placement.get_split_factor())
    if placement.is_partial():
        return Sbp("partial", reduction=_PENDING[placement.reduce_type()])
    return sbp.broadcast


def _labelled(tensor: Any, layout: Layout) -> Any:
    """A plain tensor does not know which ranks judge it."""
    tensor.autotest_layout = layout
    return tensor


def _check(layout: Layout, dtype: torch.dtype) -> None:
    dims = [each.dim for each in layout.sbp if each.kind == "split"]
    if layout.placement.type != "cpu":
        raise NotImplementedError("the adapter runs Paddle on the CPU only")
    if dtype not in _DTYPES:
        raise NotImplementedError(f"Paddle has no {dtype}")
    if len(set(dims)) < len(dims):
        raise NotImplementedError("Paddle splits a dimension along one mesh axis only")
    if dtype is torch.int16 and layout != Layout.broadcast(layout.placement):
        raise NotImplementedError("Paddle's gloo has no int16, and says so by ending the process")


class PaddleTarget(Target):
    """The adapter for Paddle. `Target` describes each member."""

    name = "paddle"
    script: ModuleType = paddle_script
    calls = CallMap(paddle, paddle_script, CALLS, _DTYPES)

    def __init__(self) -> None:
        self._meshes: dict[Placement, Any] = {}

    def version(self) -> str:
        return paddle.__version__

    def prepare(self, placement: Placement) -> None:
        """Paddle on a CPU crashes on a rank outside a mesh, so that rank gets plain stand-ins."""
        if len(members(placement)) > 1:
            start_groups()
            if dist.get_rank() in members(placement):
                self._meshes[placement] = ProcessMesh(placement.ranks)

    def seed(self, seed: int) -> None:
        paddle.seed(seed)

    def place(self, piece: Piece, stride: Sequence[int], requires_grad: bool) -> Any:
        layout, local = piece.layout, piece.local
        _check(layout, piece.dtype)
        if dist.get_rank() not in members(layout.placement):
            local = local.new_zeros(piece.shape)
        placements = [_to_paddle(each) for each in layout.sbp]
        tensor = from_local(local, piece.shape, self._meshes.get(layout.placement), placements)
        tensor.stop_gradient = not requires_grad
        return _labelled(tensor, layout)

    def copy(self, tensor: Any, local: torch.Tensor | None = None) -> Any:
        with paddle.set_grad_enabled(torch.is_grad_enabled()):
            return _labelled(writable(tensor, local), tensor.autotest_layout)

    def redistribute(self, tensor: Any, layout: Layout) -> Any:
        _check(layout, torch_dtype(tensor))
        if tensor.autotest_layout.placement != layout.placement:
            raise NotImplementedError("Paddle on a CPU cannot move a tensor to another mesh")
        mesh, placements = self._meshes.get(layout.placement), [_to_paddle(each) for each in layout.sbp]
        with paddle.set_grad_enabled(torch.is_grad_enabled()):
            return _labelled(paddle_script.redistribute(True, tensor, mesh, placements), layout)

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tensors = (leaf for _, leaf in leaves((args, kwargs)) if hasattr(leaf, "autotest_layout"))
        if len({each.autotest_layout.placement for each in tensors}) > 1:
            raise NotImplementedError("Paddle on a CPU cannot mix tensors of different meshes")
        with paddle.set_grad_enabled(torch.is_grad_enabled()):
            return function(*args, **kwargs)

    def allowing_constants(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def adopt(self, result: Any, placement: Placement) -> Any:
        if not isinstance(result, paddle.Tensor):
            return None
        return (
            result if hasattr(result, "autotest_layout") else _labelled(result, Layout.broadcast(placement))
        )

    def read(self, tensor: Any) -> Piece:
        layout, shape = tensor.autotest_layout, tuple(tensor.shape)
        if tensor.is_dist():
            layout = Layout(layout.placement, tuple(map(_from_paddle, tensor.placements)))
        elif not layout.fits(shape):  # an in-place op has taken the dimension that one rank "splits"
            layout = Layout.broadcast(layout.placement)
        return Piece(local_of(tensor), shape, torch_dtype(tensor), layout)

    def requires_grad(self, tensor: Any) -> bool:
        return not tensor.stop_gradient

    def on_gradient(self, tensor: Any, report: Callable[[Any], None]) -> None:
        tensor.register_hook(lambda gradient: None if gradient is None else report(gradient))

    def refuses(self, error: Exception) -> bool:
        return isinstance(error, NotImplementedError) or bool(_REFUSALS.search(str(error)))
