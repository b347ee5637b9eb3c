"""FSDP2 swaps a module's parameters while it runs, and FSDP1 keeps them in one flat tensor."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from autotest._recording.script.trainers.dtensor import layout_of
from autotest._recording.script.trainers.slots import Slot, Stretch, ranks_of


def fsdp2_slots(module: Any) -> Iterator[Slot]:
    if not hasattr(type(module), "_get_fsdp_state"):
        return
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    for entry in (entry for group in groups if group for entry in group.fsdp_params):
        names = ("shard_process_group", "replicate_process_group")
        data_ranks = ranks_of(*(getattr(entry.mesh_info, name, None) for name in names))
        info = entry._module_info
        # Until its first forward pass, FSDP2 has not noticed a parameter that `to_empty` has replaced.
        is_sharded = entry.sharded_state.name == "SHARDED"
        tensor = info.module._parameters[info.param_name] if is_sharded else entry.sharded_param
        stretch = Stretch(tensor, layout_of(tensor) | {"data_ranks": data_ranks})
        owners = zip(
            [info.module, *info.shared_modules], [info.param_name, *info.shared_param_names], strict=True
        )
        for owner, attribute in owners:
            yield Slot(owner, attribute, stretch, stretch)


def fsdp1_slots(module: Any) -> Iterator[Slot]:
    if (handle := vars(module).get("_handle")) is None or not hasattr(handle, "flat_param"):
        return
    flat = handle.flat_param
    ranks = ranks_of(handle.process_group, vars(module).get("_inter_node_pg"))
    shard, slots = getattr(flat, "_local_shard", flat), {}
    for number, (info, shape, part) in enumerate(
        zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True)
    ):
        first, length = part.intra_param_start_idx or 0, part.numel_in_shard or 0
        layout = {"shape": tuple(shape), "span": (first, first + length), "peers": ranks, "data_ranks": ranks}
        start = part.offset_in_shard or 0
        parameter = (
            Stretch(flat._params[number], layout, 0, length)
            if flat._params
            else Stretch(flat, layout, start, length)
        )
        slot = Slot(
            info.module, info.param_name, Stretch(shard, layout, start, length), parameter, number=number
        )
        slots[id(info.module), info.param_name] = slot
        yield slot
    for tied in flat._shared_param_infos:
        yield replace(
            slots[id(tied.prim_module), tied.prim_param_name], module=tied.module, attribute=tied.param_name
        )
