"""The sound plans. Each takes a model, a function that may spoil the parallel one, and further options."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.pipelining import Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from training_plans.accumulation import ddp
from training_plans.experts import Looped, Moe, expert_parallel, own_experts
from training_plans.meshes import CP, context_parallel
from training_plans.nets import DP, Lm, batch, fsdp, split_by_hand, tensor_parallel
from training_plans.pipelines import pipeline

from autotest import check_model


@dataclass(frozen=True)
class SoundPlan:
    kind: str
    model: Callable
    check: Callable


def mlps_by_hand(model, mesh):
    for block in model.blocks.values():
        split_by_hand(block.mlp)


def sequence_parallel(model, mesh):
    plan = {
        "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "blocks.*.norm[12]": SequenceParallel(use_local_output=True),
        "blocks.*.attention": PrepareModuleInput(
            input_layouts=Shard(1), desired_input_layouts=Replicate(), use_local_output=True
        ),
        "blocks.*.attention.[qkv]": ColwiseParallel(),
        "blocks.*.attention.out": RowwiseParallel(output_layouts=Shard(1)),
        "blocks.*.mlp.up": ColwiseParallel(input_layouts=Shard(1)),
        "blocks.*.mlp.down": RowwiseParallel(output_layouts=Shard(1)),
        "norm": SequenceParallel(),
        "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    parallelize_module(model, mesh, plan)


def in_place(plan, **fixed):
    def check(model, spoil, **options):
        def spoilt(model, mesh):
            made = plan(model, mesh)
            spoil(model)
            return made

        check_model(model, spoilt, **fixed, **options)

    return check


def staged(schedule):
    def check(model, spoil, **options):
        dtype = model.head.weight.dtype
        pipeline(dtype, schedule, model=model, change=lambda stage, mesh: spoil(stage), **options)

    return check


dense = functools.partial(Lm, 1)
SOUND = {
    "dtensor": SoundPlan("tensor", dense, in_place(tensor_parallel)),
    "slices": SoundPlan("tensor", dense, in_place(mlps_by_hand)),
    "sequence": SoundPlan("sequence", dense, in_place(sequence_parallel)),
    "context": SoundPlan("sequence", dense, in_place(context_parallel(), **CP)),
    "ddp": SoundPlan("data", dense, in_place(ddp, **DP)),
    "fsdp": SoundPlan("data", dense, in_place(fsdp, micro_batches=2, **DP)),
    "gpipe": SoundPlan("pipeline", Lm, staged(ScheduleGPipe)),
    "1f1b": SoundPlan("pipeline", Lm, staged(Schedule1F1B)),
    "all_to_all": SoundPlan("expert", functools.partial(dense, Moe), in_place(expert_parallel(), **DP)),
    "own_experts": SoundPlan(
        "expert", functools.partial(dense, Looped), in_place(own_experts(lambda *_: None))
    ),
}


def initialised(model, how):
    """As torch leaves it; with zeros for biases and each branch's last layer; or with large weights."""
    for name, weight in model.named_parameters():
        if how == "zeros" and (name.endswith("bias") or ".out." in name or ".down." in name):
            nn.init.zeros_(weight)
        elif how == "large" and weight.ndim > 1:
            weight.data *= 3
    return model


def run_sound(name, dtype, seed):
    """The seed also picks how the model starts and how it is trained."""
    plan = SOUND[name]
    model = initialised(plan.model(), ("default", "zeros", "large")[seed % 3]).to(dtype)
    optimizers = [
        None,
        lambda weights: torch.optim.AdamW(weights, 1e-2, foreach=False),
        lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9, foreach=False),
        None,
    ]
    batches = [batch(8, 8 - 4 * (seed % 2)) for _ in range(2 if seed % 10 == 9 else 1)]
    plan.check(model, lambda model: None, batches=batches, optimizer=optimizers[seed % 4])
