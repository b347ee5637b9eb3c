"""Data-parallel training on the machine's accelerator or on `DEVICE`, in a loop that does not wait for it.

`launch/gpu` runs it too. The stand-in accelerator is left to `--import`, and there it counts the waits.
"""

import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
DEVICE = os.environ.get("DEVICE") or torch.accelerator.current_accelerator().type
MICRO_BATCHES = int(os.environ.get("MICRO_BATCHES", 2))
STEPS, DEVICES = 4, torch.accelerator.device_count()
waits_so_far = torch.ops.stand_in.waits if DEVICE == "standin" else int

torch.manual_seed(0)
torch.accelerator.set_device_index(RANK % DEVICES)
model = nn.Sequential(nn.Embedding(32, 160), nn.LayerNorm(160), nn.GELU(), nn.Linear(160, 32)).to(DEVICE)
if RANKS > 1:
    dist.init_process_group(dist.get_default_backend_for_device(DEVICE) if RANKS <= DEVICES else "gloo")
    if os.environ.get("PLAN") == "fsdp":
        from torch.distributed.fsdp import fully_shard

        fully_shard(model)
    else:
        model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)

waits = []
for batch in torch.randint(32, (STEPS, 8, 6)):
    before = waits_so_far()
    for tokens in batch.chunk(RANKS)[RANK].to(DEVICE, non_blocking=True).chunk(MICRO_BATCHES):
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        (loss / MICRO_BATCHES).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()
    waits.append(waits_so_far() - before)
if DEVICE == "standin":
    Path(f"waits-{RANK}.json").write_text(json.dumps(waits))
if RANKS > 1:
    dist.destroy_process_group()
