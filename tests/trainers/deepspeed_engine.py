"""DeepSpeed's engine on gloo, with ZeRO of STAGE 0 to 3."""

import deepspeed
import torch
from settings import BUG, PRECISION, RANK, SEED, STEPS, WORLD, setting
from torch import nn

BATCH, ACCUM = 16, setting("ACCUM", 2)

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled at each start
deepspeed.init_distributed("gloo")
torch.manual_seed(SEED)
model = nn.Sequential(nn.Linear(7, 19), nn.LayerNorm(19), nn.SiLU(), nn.Linear(19, 3))
trained = [parameter for parameter in model.parameters() if BUG != "head_left_out" or len(parameter) != 3]
groups = [
    {"params": [parameter for parameter in trained if parameter.dim() > 1]},
    {"params": [parameter for parameter in trained if parameter.dim() == 1], "weight_decay": 0.0},
]
config = {
    "train_batch_size": BATCH,
    "gradient_accumulation_steps": ACCUM,
    "gradient_clipping": setting("CLIP", 0.5),
    "bf16": {"enabled": PRECISION == "bfloat16"},
    "zero_optimization": {
        "stage": setting("STAGE", 2),
        "reduce_bucket_size": 512,
        "allgather_bucket_size": 512,
    },
}
optimizer = torch.optim.AdamW(groups, lr=0.02 * (RANK + 1) if BUG == "rate_by_rank" else 0.02)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

for step in range(STEPS):
    batch = torch.randn(BATCH, 7, generator=torch.Generator().manual_seed(1000 * SEED + step))
    for inputs in batch.chunk(WORLD)[0 if BUG == "same_rows" else RANK].chunk(ACCUM):
        outputs = engine(inputs.bfloat16() if PRECISION == "bfloat16" else inputs)
        loss = (outputs.float() - inputs[:, :3].square()).square().mean()
        engine.backward(loss / ACCUM if BUG == "divided_again" else loss)
        engine.step()
    if RANK == 0:
        print(f"step {step + 1}: loss {loss.item():.5f}")
torch.distributed.barrier()
torch.distributed.destroy_process_group()
