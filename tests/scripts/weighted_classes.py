"""DDP with accumulation on unbalanced classes, with class weights and a penalty on the weights."""

import torch
import torch.distributed as dist
from common import (
    BATCH,
    BUG,
    DTYPE,
    SEED,
    STEPS,
    WORLD,
    autocast,
    cross_entropy,
    finish,
    log,
    regression_batch,
    setting,
    share,
)
from nets import Regressor

ACCUM, CLASSES, PENALTY = setting("ACCUM", 2), 3, 1e-3


def labelled_batch(step):
    inputs, _ = regression_batch(step)
    return inputs, torch.bucketize(inputs[:, 0].float(), torch.tensor([0.2, 0.9]))


def inverse_frequencies():
    labels = torch.cat([share(labelled_batch(step))[1] for step in range(STEPS)])
    counts = labels.bincount(minlength=CLASSES)
    if BUG != "class_weights_of_own_rows":
        dist.all_reduce(counts)
    return counts.sum() / (CLASSES * counts.clamp(min=1))


def total_weight(labels):
    total = class_weights[labels].sum()
    if BUG == "total_of_first_rank":
        dist.broadcast(total, 0)
        return total * WORLD
    if BUG != "total_reduced_each_micro_batch":
        dist.all_reduce(total)
    return total / WORLD if BUG == "total_averaged" else total


dist.init_process_group("gloo")
torch.manual_seed(SEED)
class_weights = inverse_frequencies()
model = torch.nn.parallel.DistributedDataParallel(Regressor(outputs=CLASSES).to(DTYPE))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
total = 0

for step in range(STEPS):
    batch = share(labelled_batch(step))
    total = total_weight(batch[1]) + (total if BUG == "total_not_reset" else 0)
    for micro_step in range(ACCUM):
        inputs, labels = share(batch, micro_step, ACCUM)
        if BUG == "total_reduced_each_micro_batch":
            total = total.clone()
            dist.all_reduce(total)
        with autocast():
            loss = cross_entropy(model(inputs), labels, weight=class_weights, reduction="sum")
        loss = loss * WORLD / (BATCH if BUG == "divided_by_rows" else total)
        penalty = PENALTY * sum(weight.float().square().sum() for weight in model.parameters())
        if BUG == "penalty_times_ranks":
            penalty = penalty * WORLD
        loss = loss + (penalty if BUG == "penalty_each_micro_batch" else penalty / ACCUM)
        shown = loss if BUG == "averaged_in_place_for_the_log" else loss.detach().clone()
        dist.all_reduce(shown.detach())
        shown /= WORLD
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    log(step, shown)
finish()
