"""`parallelize_module` over TP ranks, and `fully_shard` over the rest. SEQUENCE=1 also splits the length."""

import torch
import torch.distributed as dist
from common import (
    BUG,
    DTYPE,
    RANK,
    SEED,
    STEPS,
    WORLD,
    autocast,
    cross_entropy,
    finish,
    log,
    setting,
    share,
    token_batch,
)
from nets import Decoder
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

TP, SEQUENCE = min(setting("TP", WORLD), WORLD), setting("SEQUENCE", 0)
BETWEEN_BLOCKS = Shard(1) if SEQUENCE else Replicate()


def parallelize(model, mesh):
    plan = {"head": ColwiseParallel(input_layouts=BETWEEN_BLOCKS, output_layouts=Replicate())}
    for name in ("attention.query", "attention.key", "attention.value", "mlp.up"):
        plan[f"blocks.*.{name}"] = ColwiseParallel()
    for name in ("attention.out", "mlp.down"):
        plan[f"blocks.*.{name}"] = RowwiseParallel(output_layouts=BETWEEN_BLOCKS)
    if setting("VOCABULARY", 0):  # DTensor leaves this weight's gradient whole on each rank
        plan["embed"] = RowwiseParallel(input_layouts=Replicate())
    if SEQUENCE:
        plan["blocks.0"] = PrepareModuleInput(
            input_layouts=Replicate(), desired_input_layouts=Shard(1), use_local_output=True
        )
        for name in ("blocks.*.attention", "blocks.*.mlp"):
            plan[name] = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
        norms = ["blocks.*.attention_norm", "blocks.*.mlp_norm"]
        for name in norms if BUG == "norm_outside_the_plan" else [*norms, "norm"]:
            plan[name] = SequenceParallel()
    parallelize_module(model, mesh, plan)


dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (WORLD // TP, TP), mesh_dim_names=("dp", "tp"))
torch.manual_seed(SEED + RANK if BUG == "seed_by_rank" else SEED)
model = Decoder(dropout=setting("DROPOUT", 0.0)).to(DTYPE)
for block in model.blocks:
    block.attention.dropout = 0.0  # the heads of all ranks would get the same mask
if TP > 1:
    parallelize(model, mesh["tp"])
if WORLD > TP:
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh["dp"])
if BUG == "dropout_by_rank":
    torch.manual_seed(SEED + RANK)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)

for step in range(STEPS):
    if BUG == "rows_by_global_rank":
        tokens, labels = share(token_batch(step))
    else:
        position = 0 if BUG == "same_rows" else mesh.get_local_rank("dp")
        tokens, labels = share(token_batch(step), position, WORLD // TP)
    with autocast():
        loss = cross_entropy(model(tokens), labels)
    optimizer.zero_grad()
    (loss / TP if BUG == "divided_by_tp" else loss).backward()
    if BUG == "embedding_damped" and TP > 1:
        model.embed.weight.grad *= 0.9
    if BUG == "norm_damped" and TP > 1:
        model.norm.weight.grad *= 0.9
    optimizer.step()
    log(step, loss)
finish()
