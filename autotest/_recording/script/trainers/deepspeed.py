"""DeepSpeed's optimizers step flat float32 partitions, and under ZeRO-3 the model's weights are split too."""

from typing import Any

import torch

from autotest._recording.script.events import Ranks
from autotest._recording.script.trainers.slots import Slot, Stretch, ranks_of


def is_engine(module: torch.nn.Module) -> bool:
    return hasattr(type(module), "zero_optimization_stage")


def data_ranks(engine: Any) -> Ranks:
    return ranks_of(engine.data_parallel_group or torch.distributed.group.WORLD)


def clip_factor(engine: Any) -> float | None:
    """It clips gradients that no parameter shows."""
    limit, norm = engine.gradient_clipping(), getattr(engine.optimizer, "_global_grad_norm", None)
    return min(1.0, limit / float(norm)) if limit and norm else None


def partition(slot: Slot) -> None:
    """Correct the slot of a parameter that ZeRO has taken over."""
    parameter: Any = slot.parameter.tensor
    if getattr(parameter, "ds_tensor", None) is not None:
        ranks = ranks_of(parameter.ds_process_group or torch.distributed.group.WORLD)
        size = parameter.ds_tensor.numel()
        if not ranks:
            slot.values = Stretch(torch.empty(0, device="meta"))
            return  # the script has destroyed its groups, and is exiting
        first = min(ranks.index(torch.distributed.get_rank()) * size, parameter.ds_numel)
        length = min(size, parameter.ds_numel - first)
        layout = {"shape": tuple(parameter.ds_shape), "span": (first, first + length), "peers": ranks}
        slot.values = Stretch(parameter.ds_tensor, layout, 0, length)
        slot.parameter = Stretch(parameter, layout, 0, 0)
        zero = getattr(parameter, "_z3_optimizer", None)
        if zero is not None and parameter.requires_grad:
            group, start, _ = zero.grad_position[zero.get_param_id(parameter)]
            slot.master = Stretch(zero.fp32_partitioned_groups_flat[group], layout, start, length)
    elif (mapping := getattr(parameter, "_hp_mapping", None)) is not None:
        first, length = mapping.lp_fragment_address.start, mapping.lp_fragment_address.numel
        layout = {"shape": tuple(parameter.shape), "span": (first, first + length)}
        layout["peers"] = ranks_of(parameter._dp_group)
        slot.master = Stretch(mapping.hp_fragment._base, layout, mapping.hp_fragment_address.start, length)
