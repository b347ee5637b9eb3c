"""Data parallelism that sums gradients in flat buckets. The positions are thawed in the third step."""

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
    share,
    token_batch,
)
from nets import Decoder

ACCUM, BUCKET_SIZE, DEVICES_PER_NODE = 2, 3000, 8


def plan_buckets():
    weights = dict(model.named_parameters(remove_duplicate=BUG != "tied_weight_listed_twice"))
    if BUG == "order_differs_by_rank" and RANK > 0:
        key, value = "blocks.0.attention.key.weight", "blocks.0.attention.value.weight"
        weights[key], weights[value] = weights[value], weights[key]
    groups, waiting = [], []
    for weight in weights.values():
        if weight.requires_grad:
            waiting.append(weight)
        if sum(member.numel() for member in waiting) >= BUCKET_SIZE:
            groups.append(waiting)
            waiting = []
    if waiting and BUG != "last_bucket_not_sent":
        groups.append(waiting)
    return [(group, torch.zeros(sum(member.numel() for member in group))) for group in groups]


def sum_buckets():
    if WORLD == 1:
        return
    for group, bucket in buckets:
        if BUG != "bucket_not_cleared":
            bucket.zero_()
        bucket += torch.cat([weight.grad.flatten() for weight in group])
        dist.all_reduce(bucket)
        offset = 0
        for weight in group:
            weight.grad.copy_(bucket[offset : offset + weight.numel()].view_as(weight))
            offset += len(weight) if BUG == "offset_by_rows" else weight.numel()


dist.init_process_group("gloo")
torch.manual_seed(SEED)
model = Decoder(depth=1).to(DTYPE)
model.embed.weight = model.head.weight
model.positions.requires_grad_(False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
buckets = plan_buckets()
replicas = DEVICES_PER_NODE if BUG == "divided_by_devices_per_node" and WORLD > 1 else WORLD

for step in range(STEPS):
    if step == 2:
        model.positions.requires_grad_(True)
        if BUG != "thawed_weight_in_no_bucket":
            buckets = plan_buckets()
    batch = share(token_batch(step))
    for micro_step in range(ACCUM):
        tokens, labels = share(batch, micro_step, ACCUM)
        with autocast():
            loss = cross_entropy(model(tokens), labels)
        (loss / (ACCUM * replicas)).backward()
        if micro_step == ACCUM - 1 or BUG == "summed_each_micro_batch":
            sum_buckets()
    optimizer.step()
    optimizer.zero_grad()
    log(step, loss)
finish()
