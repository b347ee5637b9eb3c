"""DDP with accumulation, ragged labels, clipping and a schedule. On one rank it has no process group."""

from contextlib import nullcontext

import torch
import torch.distributed as dist
from common import (
    BATCH,
    BUG,
    DTYPE,
    IGNORED,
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
from torch import nn

ACCUM = setting("ACCUM", 2)
LR = 0.01 * WORLD if BUG == "rate_times_ranks" else 0.01


def own_rows(batch):
    if BUG == "overlapping_rows":
        size = BATCH // WORLD
        return [tensor[RANK * size // 2 :][:size] for tensor in batch]
    return share(batch, 0 if BUG == "same_rows" else RANK)


def syncs(micro_step):
    if BUG == "never_synced":
        return False
    return micro_step == (0 if BUG == "synced_too_early" else ACCUM - 1)


def weight(labels, rank_labels, micro_labels):
    """Of one token's loss. DDP takes the mean over the ranks, which a mean over all tokens must undo."""
    if BUG == "mean_of_rank_means":
        return 1 / (rank_labels != IGNORED).sum()
    if BUG == "mean_of_micro_batch_means":
        return 1 / (micro_labels != IGNORED).sum() / ACCUM
    mistakes = {"mean_not_undone": 1 / WORLD, "divided_by_accum": 1 / ACCUM, "scale": setting("SCALE", 1.25)}
    return WORLD / (labels != IGNORED).sum() * mistakes.get(BUG, 1)


torch.manual_seed(SEED + RANK)
model = decoder = Decoder().to(DTYPE)
if WORLD > 1:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(decoder)
if BUG == "reset_after_wrapping":
    decoder.head.reset_parameters()

trained = [p for p in decoder.parameters() if BUG != "head_left_out" or p is not decoder.head.weight]
groups = [
    {"params": [p for p in trained if p.dim() > 1], "weight_decay": 0.1},
    {"params": [p for p in trained if p.dim() == 1], "weight_decay": 0.0},
]
if setting("OPTIMIZER", "adamw") == "sgd":
    optimizer = torch.optim.SGD(groups, lr=30 * LR, momentum=0.9)
else:
    optimizer = torch.optim.AdamW(groups, lr=LR, fused=setting("OPTIMIZER", "adamw") == "fused")
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)

for step in range(STEPS):
    tokens, labels = token_batch(step, ragged=True)
    rank_tokens, rank_labels = own_rows((tokens, labels))
    for micro_step in range(ACCUM):
        micro_tokens, micro_labels = share((rank_tokens, rank_labels), micro_step, ACCUM)
        if BUG == "zeroed_each_micro_batch":
            model.zero_grad()
        with nullcontext() if WORLD == 1 or syncs(micro_step) else model.no_sync():
            with autocast():
                logits = decoder(micro_tokens) if BUG == "bypassed_wrapper" else model(micro_tokens)
            loss = cross_entropy(logits, micro_labels, reduction="sum")
            loss = loss * weight(labels, rank_labels, micro_labels)
            if BUG == "infinite_loss" and step == 2 and RANK == WORLD - 1:
                loss = loss / 0
            loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.3)
    optimizer.step()
    if BUG != "zeroed_on_first_rank" or RANK == 0:
        model.zero_grad()
    for _ in range({"schedule_per_rank": WORLD, "schedule_on_first_rank": int(RANK == 0)}.get(BUG, 1)):
        schedule.step()
    log(step, loss)
finish()
