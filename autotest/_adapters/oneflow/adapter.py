"""OneFlow's global tensors on the CPU as the target."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import ModuleType
from typing import Any

import torch

from autotest import sbp
from autotest._adapters.oneflow import script as oneflow_script
from autotest._adapters.oneflow.calls import CALLS
from autotest._adapters.oneflow.script import from_local, local_of, split_dim, torch_dtype, writable
from autotest._core.world import world
from autotest.placement import Layout, Placement
from autotest.sbp import Sbp
from autotest.targets.mapping import CallMap
from autotest.targets.protocol import Piece, Target, as_used, holdable

_DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64),
    *(torch.float16, torch.float32, torch.float64),
)
_TOO_FEW = "OneFlow has no tensor with fewer slices than ranks to split them among"
_COLOURS = re.compile(r"\x1b\[[\d;]*m")  # OneFlow puts them into its errors, wherever those go
# Besides `NotImplementedError`, these are the messages by which OneFlow declines.
_REFUSALS = re.compile(
    "|".join(
        (
            "Cannot find the kernel matching",
            "Expected all tensors to be on the same placement",
            "global-to-global not supported",
            "has no maching sbp after flitering",  # sic; an in-place op has no rule that keeps the layout
            "Input tensor dim must greater than normalized dim",
        )
    )
)


class OneFlowTarget(Target):
    """The adapter for OneFlow. `Target` describes each member."""

    name = "oneflow"
    script: ModuleType = oneflow_script
    partials = (sbp.partial_sum,)
    empty_shards = False
    balanced = True

    def __init__(self) -> None:
        """OneFlow starts here and not in `prepare`, so that a test's body can import it."""
        self._flow = oneflow_script.start(world.host)
        self.calls = CallMap(self._flow, oneflow_script, CALLS, _DTYPES)

    def version(self) -> str:
        return self._flow.__version__

    def prepare(self, placement: Placement) -> None:
        """OneFlow has no groups to start."""

    def seed(self, seed: int) -> None:
        self._flow.manual_seed(seed)

    def _theirs(self, layout: Layout) -> tuple[Any, list[Any]]:
        if layout.placement.type != "cpu":
            raise NotImplementedError("the adapter runs OneFlow on the CPU only")
        if other := [each for each in layout.sbp if each.kind == "partial" and each not in self.partials]:
            raise NotImplementedError(f"OneFlow has no {other[0]}")
        names = self._flow.sbp
        kinds = {"broadcast": names.broadcast, "partial": names.partial_sum}
        axes = [names.split(each.dim) if each.kind == "split" else kinds[each.kind] for each in layout.sbp]
        return self._flow.placement("cpu", layout.placement.ranks), axes

    def _ours(self, axis: Any) -> Sbp:
        if axis == self._flow.sbp.broadcast:
            return sbp.broadcast
        dim = split_dim(axis)
        return sbp.partial_sum if dim is None else sbp.split(dim)

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Kernels run in the background, even after an error. One that aborts must do so in its own step."""
        try:
            with self._flow.enable_grad() if torch.is_grad_enabled() else self._flow.no_grad():
                yield
        except Exception as error:
            error.args = tuple(
                _COLOURS.sub("", each) if isinstance(each, str) else each for each in error.args
            )
            raise
        finally:
            oneflow_script.wait_for_kernels()

    def place(self, piece: Piece, stride: Sequence[int], requires_grad: bool) -> Any:
        if piece.dtype not in _DTYPES:
            raise NotImplementedError(f"the adapter has no {piece.dtype} on OneFlow")
        layout = piece.layout
        if holdable(self, layout, piece.shape) != layout:
            raise NotImplementedError(_TOO_FEW)
        return from_local(piece.local, piece.shape, *self._theirs(layout)).requires_grad_(requires_grad)

    def copy(self, tensor: Any, local: torch.Tensor | None = None) -> Any:
        with self._running():
            return writable(tensor, local)

    def redistribute(self, tensor: Any, layout: Layout) -> Any:
        try:
            with self._running():
                return oneflow_script.redistribute(True, tensor, *self._theirs(layout))
        except RuntimeError as error:
            # The same check is a finding when it fails on a layout that an op has chosen for itself.
            if "PhysicalShape" in str(error) and holdable(self, layout, tensor.shape) != layout:
                raise NotImplementedError(_TOO_FEW) from error
            raise

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with self._running():
            return function(*args, **kwargs)

    def allowing_constants(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def adopt(self, result: Any, placement: Placement) -> Any:
        if not isinstance(result, self._flow.Tensor):
            return None
        if result.is_global:
            return result
        return from_local(local_of(result), result.shape, *self._theirs(Layout.broadcast(placement)))

    def read(self, tensor: Any) -> Piece:
        placement = Placement("cpu", tensor.placement.ranks.tolist())
        layout = Layout(placement, tuple(map(self._ours, tensor.sbp)))
        return Piece(local_of(tensor), tuple(tensor.shape), torch_dtype(tensor), as_used(self, layout))

    def on_gradient(self, tensor: Any, report: Callable[[Any], None]) -> None:
        tensor.register_hook(lambda gradient: report(gradient))  # OneFlow takes no builtin as a hook

    def refuses(self, error: Exception) -> bool:
        return isinstance(error, NotImplementedError) or bool(_REFUSALS.search(str(error)))
