"""Two towers with a learned temperature. Each rank scores its own pairs against those of all ranks."""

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
    regression_batch,
    share,
)
from nets import Regressor
from torch import nn


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, own):
        dist.all_gather(parts := [torch.empty_like(own) for _ in range(WORLD)], own.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.contiguous().clone()
        if BUG != "other_ranks_terms_dropped":
            dist.all_reduce(gradient)
        return gradient.chunk(WORLD)[RANK]


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = Regressor(outputs=8), Regressor(3, 8)
        self.log_scale = nn.Parameter(torch.tensor(1.5))

    def forward(self, inputs, targets):
        dim = 0 if BUG == "normalised_over_the_batch" else -1
        left, right = self.left(inputs).float(), self.right(targets).float()
        left, right = nn.functional.normalize(left, dim=dim), nn.functional.normalize(right, dim=dim)
        return left * self.log_scale.float().exp(), right


def matching_loss(queries, keys):
    labels = torch.arange(len(queries))
    if BUG == "own_negatives_only":
        return cross_entropy(queries @ keys.T, labels)
    keys = Gather.apply(keys.detach() if BUG == "gathered_without_gradient" else keys)
    offset = 0 if BUG == "labels_not_offset" else RANK * len(queries)
    return cross_entropy(queries @ keys.T, labels + offset)


dist.init_process_group("gloo")
torch.manual_seed(SEED)
model = nn.parallel.DistributedDataParallel(Towers().to(DTYPE))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for step in range(STEPS):
    inputs, targets = share(regression_batch(step))
    with autocast():
        left, right = model(inputs, targets.to(DTYPE))
    loss = (matching_loss(left, right) + matching_loss(right, left)) / 2
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    log(step, loss)
finish()
