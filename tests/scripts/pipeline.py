"""A stage for each rank, with the embedding tied to the head. SCHEDULE is GPipe or 1F1B."""

import torch
import torch.distributed as dist
from common import (
    BUG,
    DTYPE,
    RANK,
    SEED,
    STEPS,
    VOCAB,
    WORLD,
    autocast,
    cross_entropy,
    finish,
    setting,
    share,
    token_batch,
)
from nets import WIDTH, Block
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

ACCUM, DEPTH, MICRO_BATCHES = setting("ACCUM", 1), 4, 4
IS_FIRST, IS_LAST = RANK == 0, RANK == WORLD - 1


class TiedDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.ModuleDict({str(index): Block() for index in range(DEPTH)})
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.embed.weight = self.head.weight

    def keep_own_stage(self):
        for index in range(DEPTH):
            if index * WORLD // DEPTH != RANK:
                del self.blocks[str(index)]
        if not IS_FIRST:
            self.embed = None
        if not IS_LAST:
            self.norm = self.head = None

    def forward(self, x):
        with autocast():
            if self.embed is not None:
                x = self.embed(x)
            for block in self.blocks.values():
                x = block(x)
            return x if self.head is None else self.head(self.norm(x))


def loss_of(logits, labels):
    """With accumulation the script scales the loss, or the schedule would scale earlier gradients again."""
    return cross_entropy(logits, labels) / (ACCUM if schedule_scales else ACCUM * MICRO_BATCHES)


dist.init_process_group("gloo")
torch.manual_seed(SEED)
model = TiedDecoder().to(DTYPE)
tied = model.head.weight
schedule_scales = ACCUM == 1 or BUG == "accumulated_scaled_again"
if WORLD > 1:
    model.keep_own_stage()
    ends = dist.new_group([0, WORLD - 1])
    pipeline = {"GPipe": ScheduleGPipe, "1F1B": Schedule1F1B}[setting("SCHEDULE", "1F1B")](
        PipelineStage(model, RANK, WORLD, torch.device("cpu")),
        MICRO_BATCHES,
        loss_fn=loss_of,
        scale_grads=schedule_scales and BUG != "not_normalised",
    )
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)

for step in range(STEPS):
    optimizer.zero_grad()
    losses = []
    for part in range(ACCUM):
        tokens, labels = share(token_batch(step), part, ACCUM)
        if WORLD == 1:
            losses = [cross_entropy(model(tokens), labels)]
            (losses[0] / ACCUM).backward()
        elif IS_FIRST:
            pipeline.step(tokens)
        elif IS_LAST:
            pipeline.step(target=labels, losses=losses)
        else:
            pipeline.step()
    if WORLD > 1 and (IS_FIRST or IS_LAST) and BUG != "tied_gradients_not_summed":
        dist.all_reduce(tied.grad, group=ends)
        if BUG == "tied_gradients_averaged":
            tied.grad /= 2
    optimizer.step()
    if IS_LAST or BUG != "schedule_on_last_stage":
        schedule.step()
    if IS_LAST:
        print(f"step {step + 1}: loss {torch.stack(losses).mean().item():.5f}")
finish()
