"""Watch the aten calls of a step, to learn what a rank computes and what becomes of the inputs."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from autotest._core.objects.tree import leaves_of_type
from autotest._recording.capture import internals
from autotest._recording.capture.values import local_part, tensors_in

_LOOKUPS = {  # the names of the table and of the indices among the op's arguments
    "embedding": ("weight", "indices"),
    "_embedding_bag": ("weight", "indices"),
    "_embedding_bag_forward_only": ("weight", "indices"),
    "index_select": ("self", "index"),
    "index": ("self", "indices"),
}


class WorkDigest(internals.WatchingMode):
    """A checksum of all that is computed under it. Ranks with equal ones have shared no work between them."""

    def __init__(self) -> None:
        super().__init__()
        self.digest = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        # A view may be of uninitialised memory, and the result of a collective may still be on its way.
        if getattr(op, "namespace", "") != "aten" or op.is_view or "empty" in op.__name__:
            return result
        for tensor in result if isinstance(result, tuple | list) else [result]:
            local = local_part(tensor) if isinstance(tensor, torch.Tensor) else None
            if type(local) is torch.Tensor and local.is_floating_point() and not local.is_meta:
                wide = torch.float64 if local.is_cpu else torch.float32  # a device may have no float64
                total = local.detach().to(wide).sum().item()
                self.digest = zlib.crc32(f"{tuple(local.shape)} {total!r}".encode(), self.digest)
        return result


class InputReads(internals.WatchingMode):
    """Notes the paths of the inputs that any op gets. A step may take its data from elsewhere."""

    def __init__(self, batch: Any) -> None:
        super().__init__()
        self._inputs = tensors_in(batch)
        self.paths: set[str] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = {id(tensor) for tensor in leaves_of_type(torch.Tensor, (args, kwargs))}
        self.paths.update(path for path, tensor in self._inputs if id(tensor) in given)
        return op(*args, **(kwargs or {}))


@dataclass(frozen=True)
class Lookup:
    """An input whose elements are the numbers of rows in a table, as token ids are."""

    rows: int
    padding: int | None


class LookupFinder(internals.WatchingMode):
    """Finds the inputs that choose rows of a weight."""

    def __init__(self, inputs: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        integers = (torch.int32, torch.int64)
        self._inputs = {path: tensor for path, tensor in inputs.items() if tensor.dtype in integers}
        self.found: dict[str, Lookup] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._inputs and (names := _LOOKUPS.get(getattr(op, "overloadpacket", op).__name__)):
            given = internals.named_arguments(op, args, kwargs or {})
            table, indices = (given[name] for name in names)
            indices = indices[0] if isinstance(indices, list | tuple) else indices
            if isinstance(table, torch.nn.Parameter) and indices is not None and not given.get("dim"):
                padding = given.get("padding_idx", -1)
                self._note(Lookup(len(table), None if padding < 0 else padding), indices)
        return op(*args, **(kwargs or {}))

    def _note(self, lookup: Lookup, indices: torch.Tensor) -> None:
        """The ids may have been reshaped, or cut into micro-batches, or have lost their last position."""
        for path, ids in self._inputs.items():
            is_view = indices.untyped_storage().data_ptr() == ids.untyped_storage().data_ptr()
            is_copy = indices.dtype == ids.dtype and torch.equal(indices.flatten(), ids.flatten())
            if (is_view or is_copy) and lookup.rows <= self.found.get(path, lookup).rows:
                self.found[path] = lookup
