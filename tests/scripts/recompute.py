"""Activation checkpointing with dropout. CHECKPOINT is off, plain or reentrant. FROZEN=1 fixes `embed`."""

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
from torch.utils.checkpoint import checkpoint

CHECKPOINT = setting("CHECKPOINT", "plain")
OPTIONS = {
    "use_reentrant": CHECKPOINT == "reentrant" or BUG == "reentrant_after_frozen",
    "preserve_rng_state": BUG != "masks_drawn_again",
}


class Recomputing(Decoder):
    def forward(self, tokens):
        x = self.embed(tokens) + self.positions
        for block in self.blocks:
            if CHECKPOINT == "off":
                x = block(x)
            elif BUG == "late_binding":
                x = checkpoint(lambda hidden: block(hidden), x, **OPTIONS)  # noqa: B023
            else:
                x = checkpoint(block, x, **OPTIONS)
        return self.head(self.norm(x))


dist.init_process_group("gloo")
torch.manual_seed(SEED + RANK)
model = Recomputing(dropout=0.2).to(DTYPE)
if setting("FROZEN", 0):
    model.embed.requires_grad_(False)
    model.positions.requires_grad_(False)
if WORLD > 1:
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for step in range(STEPS):
    tokens, labels = share(token_batch(step))
    with autocast():
        loss = cross_entropy(model(tokens), labels)
    (loss * WORLD if BUG == "times_ranks" else loss).backward()
    optimizer.step()
    optimizer.zero_grad()
    log(step, loss)
finish()
