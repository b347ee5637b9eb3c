"""Each rank evaluates every n-th sample of a dataset whose size does not divide."""

import torch
import torch.distributed as dist
from common import BUG, DTYPE, FEATURES, RANK, SEED, WORLD, autocast, finish, regression_batch
from torch import nn

dist.init_process_group("gloo")
torch.manual_seed(SEED)
model = nn.Sequential(nn.Linear(FEATURES, 12), nn.BatchNorm1d(12), nn.Tanh(), nn.Linear(12, 3)).to(DTYPE)
model.train(BUG == "left_in_training" and WORLD > 1)
inputs, targets = regression_batch(0, 29)
if BUG == "tail_dropped":
    inputs = inputs[: len(inputs) // WORLD * WORLD]

with torch.no_grad(), autocast():
    outputs = torch.cat([model(batch) for batch in inputs[RANK::WORLD].split(4)])
error = (outputs - targets[RANK::WORLD][: len(outputs)]).square().sum()
dist.all_reduce(error)
print(f"error {error.item():.5f}")
finish()
