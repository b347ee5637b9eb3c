"""Lines that do what a function of `script.py` does, for the plain cases. Most scripts need no other."""

from collections.abc import Callable

from torch import Tensor

from autotest._core.world import world
from autotest._program.replay import shard
from autotest._program.steps import Place
from autotest.placement import members, mesh_shape, share_of

IMPORTS = """\
from torch.distributed.tensor import distribute_tensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.utils._pytree import tree_map_only"""
# The first line of a program that uses `distribute`. Each rank cuts its own shard.
DISTRIBUTE = "distribute = lambda x, *at: distribute_tensor(x, *at, src_data_rank=None) if sharded else x"
_MOST_SPELLED_OUT = 1000  # elements, on all ranks together
_WHOLE = "actual.full_tensor() if isinstance(actual, DTensor) else actual"


def placed(step: Place, value: str, layout: str, terms: str, source: Callable[[Tensor], str]) -> str | None:
    """`layout` is the source of the mesh and the placements, and `terms` that of a list.

    `source` writes a shard with the value's order in memory.
    """
    is_split = any(each.kind == "split" for each in step.layout.sbp)
    splits_nothing = is_split and not step.value.numel()
    if step.value.is_conj():
        return None
    if splits_nothing or not step.value.is_contiguous() or (step.layout.pending and is_split):
        return _from_shards(step, value, layout, source)
    if not step.layout.pending:
        return f"distribute({value}, {layout})"
    mesh, sizes, index = layout.partition(",")[0], mesh_shape(step.layout.placement), ""
    for axis in (axis for axis, each in enumerate(step.layout.sbp) if each.kind == "partial"):
        own = f"{mesh}.get_local_rank({axis if len(sizes) > 1 else ''})"
        index = f"({index}) * {sizes[axis]} + {own}" if index else own
    return f"DTensor.from_local({terms}[{index}], {layout}) if sharded else {value}"


def _from_shards(step: Place, value: str, layout: str, source: Callable[[Tensor], str]) -> str | None:
    """Spells out what each rank holds, if that is little."""
    shape, ranks = tuple(step.value.shape), members(step.layout.placement)
    shares = {rank: share for rank in ranks if (share := share_of(step.layout, shape, rank))}
    if sorted(shares) != list(range(world.size)) or step.value.numel() * len(ranks) > _MOST_SPELLED_OUT:
        return None
    wholes = step.terms if step.layout.pending else [step.value]
    shards = (source(shard(wholes[share.term], share.indices)) for _, share in sorted(shares.items()))
    own = f"[{', '.join(shards)}][dist.get_rank()]"
    whole = f"shape=torch.Size({list(shape)}), stride={step.value.stride()}"
    return f"DTensor.from_local({own}, {layout}, {whole}) if sharded else {value}"


def moved(tensor: str, layout: str) -> str:
    return f"{tensor}.redistribute({layout}) if sharded else {tensor}.clone()"


def gathered(result: str) -> str:
    return f"tree_map_only(DTensor, DTensor.full_tensor, {result})"


def checks(kind: str, is_malformed: bool, atol: float | None) -> list[str]:
    """Lines that compare the tensor `actual` with `expected`, and its metadata if the fault may be there."""
    due = "compute_local_shape_and_global_offset(actual.shape, actual.device_mesh, actual.placements)[0]"
    there = 'assert actual is not None, f"expected {expected}, actual None"'
    shape = 'assert actual.shape == expected.shape, f"expected shape {expected.shape}, actual {actual.shape}"'
    dtype = 'assert actual.dtype == expected.dtype, f"expected {expected.dtype}, actual {actual.dtype}"'
    local = [
        f"got, due = (actual.to_local().shape, actual.to_local().dtype), ({due}, actual.dtype)",
        'assert got == due, f"expected local shape and dtype {due}, actual {got}"',
    ]
    local = ["if isinstance(actual, DTensor):", *(f"    {line}" for line in local)]
    metadata = {"shape": [shape, *local], "dtype": [dtype, *local], "gradient": [there, shape, dtype, *local]}
    return [*(metadata.get(kind, [there]) if is_malformed else ()), f"actual = {_WHOLE}", _closeness(atol)]


def nest_checks(atol: float | None) -> list[str]:
    """The same for numbers, and for tuples and lists."""
    return [f"actual = {gathered('actual')}", _closeness(atol)]


def _closeness(atol: float | None) -> str:
    close = "rtol=0.05, atol=0.05" if atol is None else f"rtol=0, atol={atol:.6g}"
    options = "equal_nan=True, check_dtype=False" + ", check_device=False" * (world.device != "cpu")
    message = 'f"\\nexpected {expected}\\nactual   {actual}"'
    return f"torch.testing.assert_close(actual, expected, {close}, {options}, msg={message})"


def replica_checks() -> list[str]:
    """For a tensor `actual` that all ranks hold."""
    return [
        "seen = [None] * dist.get_world_size()",
        "dist.all_gather_object(seen, str(getattr(actual, 'placements', '')))",
        "if len(set(seen)) == 1:",
        f"    dist.all_gather_object(seen, str(({_WHOLE}).tolist()))",
        'assert len(set(seen)) == 1, f"the ranks differ: expected {seen[0]} on all, actual {seen}"',
    ]
