"""Inputs are scaled by running moments of all ranks. An average of the model is evaluated after each step."""

import copy

import torch
import torch.distributed as dist
from common import (
    BUG,
    DTYPE,
    FEATURES,
    SEED,
    STEPS,
    WORLD,
    autocast,
    finish,
    log,
    regression_batch,
    share,
    squared_error,
)
from exchanges import sum_gradients, summed
from nets import Regressor
from torch import nn

MOMENTUM, DECAY = 0.1, 0.9


class RunningScaler(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(FEATURES))
        self.register_buffer("variance", torch.ones(FEATURES))

    def observe(self, rows):
        count = len(rows) if BUG == "sums_over_own_count" else len(rows) * WORLD
        mean = rows.mean(0) if BUG == "mean_of_own_rows" else summed(rows.sum(0)) / count
        centre = rows.mean(0) if BUG == "variances_averaged" else mean
        variance = summed((rows - centre).square().sum(0)) / count
        self.mean.lerp_(mean.to(DTYPE), MOMENTUM)
        self.variance.lerp_(variance.to(DTYPE), MOMENTUM)

    def forward(self, x):
        if self.training or BUG == "observes_in_evaluation":
            self.observe(x.float())
        return (x - self.mean) * (self.variance + 1e-5).rsqrt()


@torch.no_grad()
def update_average():
    share_of_model = DECAY if BUG == "decay_on_the_wrong_side" else 1 - DECAY
    for kept, weight in zip(average.parameters(), model.parameters(), strict=True):
        kept.lerp_(weight, share_of_model)
    if BUG != "average_without_buffers":
        for kept, buffer in zip(average.buffers(), model.buffers(), strict=True):
            kept.copy_(buffer)


dist.init_process_group("gloo")
torch.manual_seed(SEED)
model = nn.Sequential(RunningScaler(), Regressor()).to(DTYPE)
average = copy.deepcopy(model).requires_grad_(False).eval()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
held_inputs, held_targets = share(regression_batch(99))

for step in range(STEPS):
    inputs, targets = share(regression_batch(step))
    with autocast():
        loss = squared_error(model(inputs), targets)
    (loss / WORLD).backward()
    sum_gradients(model.parameters())
    if BUG == "averaged_before_the_step":
        update_average()
    optimizer.step()
    optimizer.zero_grad()
    if BUG != "averaged_before_the_step":
        update_average()
    with torch.no_grad(), autocast():
        log(step, summed(squared_error(average(held_inputs), held_targets)) / WORLD)
finish()
