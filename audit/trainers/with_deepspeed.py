"""DeepSpeed's engine. STAGE is ZeRO's, CLIP the largest norm, and REDUCE says how gradients are reduced."""

import os

import torch
from regression import Network, rows
from settings import ACCUM, BATCH, CHECKPOINTS, MICRO_BATCH, PRECISION, RANKS, ROWS, STEPS, setting
from torch.nn.functional import mse_loss

os.environ["DS_ACCELERATOR"] = "cpu"  # which the import reads
import deepspeed

# Its shared-memory collectives would be compiled at the start.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("gloo")

REDUCE = setting("REDUCE", "default", "prescaled", "scattered", "all_reduce", "small_buckets")
bucket = 100 if REDUCE == "small_buckets" else 10_000
config = {
    "train_micro_batch_size_per_gpu": MICRO_BATCH,
    "gradient_accumulation_steps": ACCUM,
    "gradient_clipping": float(os.environ.get("CLIP", "0")),
    "bf16": {"enabled": PRECISION == "bf16"},
    "prescale_gradients": REDUCE == "prescaled",
    "gradient_predivide_factor": 2.0 if REDUCE == "prescaled" else 1.0,
    "zero_optimization": {
        "stage": int(setting("STAGE", "0", "1", "2", "3")),
        "reduce_bucket_size": bucket,
        "allgather_bucket_size": bucket,
        "contiguous_gradients": REDUCE != "scattered",
        "reduce_scatter": REDUCE != "all_reduce",
    },
}
torch.manual_seed(0)
model = Network()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)
if CHECKPOINTS and (CHECKPOINTS / "latest").exists():
    engine.load_checkpoint(str(CHECKPOINTS))

dtype = torch.bfloat16 if PRECISION == "bf16" else torch.float32
features, targets = (torch.stack(column).to(dtype) for column in zip(*rows(), strict=True))
for step in range(engine.global_steps, STEPS):
    batch = (torch.arange(BATCH) + step * BATCH) % ROWS
    for own in batch.chunk(RANKS)[engine.global_rank].chunk(ACCUM):
        engine.backward(mse_loss(engine(features[own], step == 0), targets[own]))
        engine.step()
    if CHECKPOINTS:
        engine.save_checkpoint(str(CHECKPOINTS))
torch.distributed.destroy_process_group()
