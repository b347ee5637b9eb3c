"""PyTorch's DTensor as the target."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication

from autotest._adapters.dtensor import internals
from autotest._adapters.dtensor import script as dtensor_script
from autotest._adapters.dtensor.placements import from_torch, placement_of, to_torch
from autotest._adapters.dtensor.rules import DTensorRules
from autotest._core.objects.modules import named_tensors, with_tensors
from autotest._core.objects.tree import map_leaves
from autotest._core.world import world
from autotest._draw.meshes import larger_mesh_of
from autotest._program.replay import copied
from autotest.placement import Layout, Placement, members, shared_layout
from autotest.targets._origins import origin_of, unwrapped
from autotest.targets.protocol import Piece

_MOST_LAYOUTS = 1024
# DTensor has no exception type for "not supported", so these are its messages.
_REFUSALS = re.compile(
    "|".join(
        (
            "does not have a sharding strategy registered",
            "redistributing to Partial is for internal use only",
            r"redistribute from .* not supported yet",
            "Redistribution from one partial type",
            r"Replicate to Partial\(\w+\) conversion is not supported",
            "Mixed Partial reduce types are not supported",
            "in-place operations that require placement changes are not supported",
            "not supported with DTensor",
            r"Cannot (un)?(flatten|shard) (unevenly|tensor with _StridedShard)",
            "requires redistribution",
            "without redistribution",
            "Attempted to (flatten|split|unbind)",
            "cannot be evenly sharded",
            "for tensor parallel convolution",
            "tp_convolution(_backward)? data exchange requires",
            "cross.mesh",
            "different meshes",
            "must have the same mesh",
            "on DTensors doesn't support",
            "with Partial is not supported yet",
            # Before 2.12, stripes could only stand for the order of two splits of one dimension.
            *["unable to be interpreted into a corresponding shard_order"] * (torch.__version__ < "2.12"),
        )
    )
)
# These come from compiled code, which leaves no frame to tell by.
_NATIVE_REFUSALS = re.compile(
    "|".join(
        (
            "not supported for tensor subclasses",
            "Invalid scalar type",  # gloo has no collectives for int16
            "data type is not supported for NCCL",
            "does not support (MIN|MAX|PRODUCT) on complex",
        )
    )
)


class _LocalClone(torch.autograd.Function):
    """`clone` would go through a sharding rule, which may move data or be wrong."""

    @staticmethod
    def forward(ctx: Any, tensor: DTensor, local: torch.Tensor | None) -> DTensor:
        ctx.set_materialize_grads(False)
        own = internals.local_tensor(tensor)
        return internals.with_local(tensor, copied(own) if local is None else local.to(own.device, copy=True))

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> tuple[DTensor, None]:  # type: ignore[override]
        return gradient, None


_copy = _LocalClone.apply  # as it is before a test patches `apply`


def _draw_on_all_ranks(device: str) -> None:
    """A process's first random op broadcasts to all ranks, also if its own mesh has only some of them."""
    module = torch.get_device_module(device)
    if hasattr(module, "set_rng_state"):  # by which DTensor decides whether to keep the generators in step
        state, everyone = module.get_rng_state(), DeviceMesh(device, list(range(dist.get_world_size())))
        DTensor.from_local(torch.zeros(1, device=device), everyone).uniform_()
        module.set_rng_state(state)


def _in_a_backward_pass(action: Callable[[], None]) -> None:
    """Each thread has a sharding cache, and an accelerator's backward passes have a thread of their own."""
    with torch.inference_mode(False):
        leaf = torch.zeros((), device=world.device, requires_grad=True)
        leaf.register_hook(lambda _: action())
        leaf.backward()


class DTensorTarget:
    """The adapter for DTensor. `Target` describes each member."""

    name = "dtensor"
    stripes = True
    script: ModuleType = dtensor_script

    def __init__(self) -> None:
        self._meshes: dict[Placement, DeviceMesh] = {}
        self._pending: dict[int, Any] = {}  # the partial placements of this case's results
        self._placements: dict[DeviceMesh, Placement] = {}
        self._layouts: dict[tuple[int, int, int], tuple[Layout, Any, Any]] = {}
        self._spec_template = lru_cache(_MOST_LAYOUTS)(self._new_spec_template)
        self.sharding_rules = DTensorRules(self.read)

    def version(self) -> str:
        return torch.__version__.partition("+")[0]

    def prepare(self, placement: Placement) -> None:
        if not self._meshes:
            _draw_on_all_ranks(placement.type)
        self._meshes[placement] = DeviceMesh(placement.type, placement.ranks)
        if larger := larger_mesh_of(placement):
            ranks, names, kept = larger
            own = DeviceMesh(placement.type, ranks, mesh_dim_names=names)[kept]
            if dist.get_rank() in members(placement):  # each other rank has a slice of its own
                self._meshes[placement] = own

    def reset(self) -> None:
        internals.clear_caches()
        _in_a_backward_pass(internals.clear_caches)
        self.sharding_rules.forget()

    def work(self) -> int:
        return internals.propagations()

    def end_case(self) -> None:
        internals.release_masks(self._pending.values())
        self._pending.clear()

    def place(self, piece: Piece, stride: Sequence[int], requires_grad: bool) -> DTensor:
        layout = piece.layout
        template = self._spec_template(layout, tuple(piece.shape), tuple(stride), piece.local.dtype)
        local = piece.local if layout.placement.type == "cpu" else piece.local.to(layout.placement.type)
        return internals.from_local(local, template, requires_grad)

    def _new_spec_template(
        self, layout: Layout, shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype
    ) -> dict[str, Any]:
        placements = tuple(map(to_torch, layout.sbp))
        return internals.spec_template(self._meshes[layout.placement], placements, shape, stride, dtype)

    def copy(self, tensor: DTensor, local: torch.Tensor | None = None) -> DTensor:
        return _copy(tensor, local)

    def redistribute(self, tensor: DTensor, layout: Layout) -> DTensor:
        mesh, placements = self._meshes[layout.placement], [to_torch(each) for each in layout.sbp]
        return self.copy(
            self.sharding_rules.moved(tensor, layout, lambda: tensor.redistribute(mesh, placements))
        )

    def traceable_move(self, layout: Layout) -> Callable[[DTensor], Any]:
        mesh, placements = self._meshes[layout.placement], [to_torch(each) for each in layout.sbp]
        return lambda tensor: tensor.redistribute(mesh, placements).clone()

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return self.sharding_rules.called(function, args, kwargs)

    def allowing_constants(self) -> AbstractContextManager[Any]:
        return implicit_replication()

    def on_one_rank(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The user's code as a function of plain tensors. It gets them on a mesh of this rank alone."""

        def run(*args: Any, **kwargs: Any) -> Any:
            mesh = internals.mesh_of_this_rank()

            def placed(leaf: Any) -> Any:
                if isinstance(leaf, torch.nn.Module):
                    return with_tensors(leaf, map_leaves(placed, named_tensors(leaf)))
                return DTensor.from_local(leaf, mesh) if isinstance(leaf, torch.Tensor) else leaf

            args, kwargs = map_leaves(placed, (args, kwargs))
            with internals.replicating_constants():
                result = function(*args, **kwargs)
            return map_leaves(lambda leaf: leaf.to_local() if isinstance(leaf, DTensor) else leaf, result)

        return run

    def adopt(self, result: Any, placement: Placement) -> DTensor | None:
        if isinstance(result, DTensor):
            return result
        if isinstance(result, torch.Tensor):
            return DTensor.from_local(result, self._meshes[placement])
        return None

    def read(self, tensor: DTensor) -> Piece:
        shape, placements = tuple(tensor.shape), tensor.placements
        layout = self._layout(tensor.device_mesh, placements, len(shape))
        local = internals.local_tensor(tensor)
        if layout.pending:
            self._pending |= {id(each): each for each in placements if each.is_partial()}
            if dist.get_rank() in members(layout.placement):
                local = internals.masked(local, tensor)
        return Piece(local if local.is_cpu else local.cpu(), shape, tensor.dtype, layout)

    def _layout(self, mesh: DeviceMesh, placements: tuple[Any, ...], ndim: int) -> Layout:
        """Results of cached rules share their placements, whose address is far quicker than their hash."""
        key = id(mesh), id(placements), ndim
        if key not in self._layouts:
            if len(self._layouts) > _MOST_LAYOUTS:
                self._layouts.clear()
            if mesh not in self._placements:
                self._placements[mesh] = placement_of(mesh)
            axes = tuple(from_torch(each, ndim) for each in placements)
            layout = shared_layout(self._placements[mesh], axes)
            self._layouts[key] = layout, mesh, placements  # which keeps the addresses taken
        return self._layouts[key][0]

    def refuses(self, error: BaseException) -> bool:
        """A message counts only if torch itself raised it, since any error may happen to have such words."""
        error = unwrapped(error)
        if isinstance(error, (NotImplementedError, *internals.DATA_DEPENDENT)):
            return True
        origin, text = origin_of(error), str(error)
        if origin is None or origin.is_decision_of_torch:
            return bool(_REFUSALS.search(text) or _NATIVE_REFUSALS.search(text))
        # NCCL refuses a dtype with a TypeError.
        is_from_cpp = origin.is_native and isinstance(error, RuntimeError | TypeError)
        return is_from_cpp and bool(_NATIVE_REFUSALS.search(text))
