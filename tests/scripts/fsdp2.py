"""`fully_shard` with accumulation. REPLICAS=2 is hybrid sharding. Its mixed precision stands for autocast."""

import torch
import torch.distributed as dist
from common import (
    BUG,
    DTYPE,
    PRECISION,
    SEED,
    STEPS,
    WORLD,
    cross_entropy,
    finish,
    log,
    setting,
    share,
    token_batch,
)
from nets import Decoder
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

ACCUM, REPLICAS = setting("ACCUM", 2), min(setting("REPLICAS", 1), WORLD)

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (REPLICAS, WORLD // REPLICAS), mesh_dim_names=("replicate", "shard"))
options = {"mesh": mesh if REPLICAS > 1 else mesh["shard"]}
if PRECISION == "autocast":
    options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)

torch.manual_seed(SEED)
model = Decoder().to(DTYPE)
unsharded = list(model.parameters())
for block in model.blocks:
    fully_shard(block, **options)
fully_shard(model, ignored_params={model.head.weight} if BUG == "ignored_head" else None, **options)
if BUG == "one_block_summed":
    model.blocks[0].set_gradient_divide_factor(1)
    model.blocks[0].set_force_sum_reduction_for_comms(True)
if BUG == "forward_before_optimizer":
    model(token_batch(99)[0])
optimizer = torch.optim.AdamW(
    unsharded if BUG == "optimizer_before_sharding" else model.parameters(), lr=0.01
)

for step in range(STEPS):
    batch = share(token_batch(step))
    for micro_step in range(ACCUM):
        tokens, labels = share(batch, 0 if BUG == "first_micro_batch_again" else micro_step, ACCUM)
        model.set_requires_gradient_sync(micro_step == (0 if BUG == "synced_too_early" else ACCUM - 1))
        loss = cross_entropy(model(tokens), labels)
        (loss / ACCUM).backward()
    shards = [p for p in model.parameters() if isinstance(p, DTensor) and p.grad is not None]
    if BUG == "only_blocks_clipped":
        shards = list(model.blocks.parameters())
    if BUG == "clipped_by_shard":
        norm = torch.nn.utils.get_total_norm([p.grad.to_local() for p in shards])
        for parameter in shards:
            parameter.grad.to_local().mul_((0.2 / norm).clamp(max=1))
    else:
        torch.nn.utils.clip_grad_norm_(shards, 0.2)
    optimizer.step()
    model.zero_grad()
    log(step, loss)
finish()
