"""FullyShardedDataParallel, with a unit for each block. ORIG=1 sets `use_orig_params`."""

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
from nets import Block, Decoder
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

dist.init_process_group("gloo")
torch.manual_seed(SEED)
decoder = Decoder().to(DTYPE)
unwrapped = list(decoder.parameters())
model = FullyShardedDataParallel(
    decoder,
    auto_wrap_policy=ModuleWrapPolicy([Block]),
    sharding_strategy=ShardingStrategy[setting("STRATEGY", "FULL_SHARD")],
    ignored_states=[decoder.head] if BUG == "ignored_head" else None,
    use_orig_params=bool(setting("ORIG", 0)),
    device_id=torch.device("cpu"),
)
optimizer = torch.optim.AdamW(
    unwrapped if BUG == "optimizer_before_wrapping" else model.parameters(), lr=0.01
)

for step in range(STEPS):
    tokens, labels = share(token_batch(step), 0 if BUG == "same_rows" else RANK)
    with autocast():
        loss = cross_entropy(model(tokens), labels)
    (loss / WORLD if BUG == "divided_by_ranks" else loss).backward()
    if BUG == "clipped_by_shard":
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.2)
    else:
        model.clip_grad_norm_(0.2)
    optimizer.step()
    model.zero_grad()
    log(step, loss)
finish()
