"""The private DTensor APIs for tensors and caches. `tests/e2e/test_private_apis.py` watches them."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor._api import _dtensor_init_helper
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._redistribute import _gen_transform_infos, redistribute_local_tensor
from torch.distributed.tensor.debug import (
    _clear_sharding_prop_cache,
    _get_fast_path_sharding_prop_cache_stats,
)
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.placement_types import _StridedShard

from autotest._program.replay import detached
from autotest.placement import chunk

# Sharding propagation runs on tensors without data, and so declines ops whose shape depends on data.
DATA_DEPENDENT = (DataDependentOutputException, DynamicOutputShapeException)
REDISTRIBUTE, MAKE_TENSOR = (
    redistribute_local_tensor,
    _dtensor_init_helper,
)  # which all moves and factories use
_new: Any = DTensor.__new__  # `__init__` does nothing, slowly
_PROPAGATOR: Any = DTensor._op_dispatcher.sharding_propagator


def clear_caches() -> None:
    _clear_sharding_prop_cache()
    _gen_transform_infos.cache_clear()


def propagations() -> int:
    """Only tracing decompositions uses the Python cache, and a hit there costs a call on meta tensors."""
    traced = _PROPAGATOR.propagate_op_sharding.cache_info()
    return _get_fast_path_sharding_prop_cache_stats()[1] + traced.misses + traced.hits // 4


def local_tensor(tensor: DTensor) -> torch.Tensor:
    """The shard itself. `to_local` would add a node to the autograd graph."""
    return settled(tensor._local_tensor)


def settled(local: torch.Tensor) -> torch.Tensor:
    return detached(local.wait() if type(local) is AsyncCollectiveTensor else local)


def has_elements(tensor: torch.Tensor) -> bool:
    """Sharding propagation calls ops on tensors that have only a shape."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter, AsyncCollectiveTensor) and not tensor.is_meta


def spec_template(
    mesh: DeviceMesh, placements: tuple[Any, ...], shape: Sequence[int], stride: Sequence[int], dtype: Any
) -> dict[str, Any]:
    """The attributes of a spec, with the hash that it keeps. Each tensor still gets a spec of its own."""
    spec = DTensorSpec(mesh, placements, TensorMeta(torch.Size(shape), tuple(stride), dtype))
    hash(spec)
    return vars(spec)


def from_local(local: torch.Tensor, template: dict[str, Any], requires_grad: bool) -> DTensor:
    """A leaf as from `DTensor.from_local`, which takes ten times as long. See `spec_template`."""
    spec = object.__new__(DTensorSpec)
    vars(spec).update(template)
    return _new(DTensor, local, spec, requires_grad=requires_grad)


def with_local(tensor: DTensor, local: torch.Tensor) -> DTensor:
    return _new(DTensor, local, tensor._spec, requires_grad=False)


def striped(dim: int, count: int) -> Any:
    return _StridedShard(dim, split_factor=count)


def stripes(placement: Any) -> int:
    """`_StridedShard`, which `view` returns."""
    return int(getattr(placement, "split_factor", 1))


def norm_power(placement: Any) -> float:
    """`_NormPartial`, which `norm` returns."""
    return getattr(placement, "norm_type", 1)


def is_masked(placement: Any) -> bool:
    return hasattr(placement, "mask_buffer")


def masked(local: torch.Tensor, tensor: DTensor) -> torch.Tensor:
    """This rank's term of a `_MaskPartial`, which `embedding` returns. Reducing it would use up the mask."""
    mesh = tensor.device_mesh
    for placement in tensor.placements:
        buffer = getattr(placement, "mask_buffer", None)
        if buffer is not None and buffer.data is not None:
            mask, local = buffer.data, local.clone()
            for axis, other in enumerate(tensor.placements):
                # The mask may be from before another mesh axis split the index.
                dim = getattr(other, "dim", mask.ndim)
                if dim < mask.ndim and mask.shape[dim] != local.shape[dim]:
                    held = chunk(range(mask.shape[dim]), mesh.size(axis), mesh.get_local_rank(axis))
                    mask = mask.narrow(dim, held[0] if held else 0, len(held))
            local[mask] = 0
    return local


def frozen_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that can be gathered later, without any effect on the tensor or on a mask that it waits for."""
    if not isinstance(tensor, DTensor):
        return tensor.detach().clone()
    placements = [Partial() if is_masked(each) else each for each in tensor.placements]
    local = masked(local_tensor(tensor), tensor).clone()
    return DTensor.from_local(
        local, tensor.device_mesh, placements, shape=tensor.shape, stride=tensor.stride()
    )


def release_masks(placements: Iterable[Any]) -> None:
    """A mask lives in the sharding cache until its result is reduced, and makes the next such call raise."""
    for placement in placements:
        while (buffer := getattr(placement, "mask_buffer", None)) is not None and buffer.refcount:
            buffer.release_mask()


def mesh_of_this_rank() -> DeviceMesh:
    """A mesh on the CPU with no process group, which all ranks would have to make together."""
    return DeviceMesh("cpu", [torch.distributed.get_rank()], _init_backend=False)


def replicating_constants() -> AbstractContextManager[Any]:
    """`implicit_replication`, which may be nested: torch's own turns it off as the inner one ends."""
    return nullcontext() if DTensor._op_dispatcher._allow_implicit_replication else implicit_replication()
