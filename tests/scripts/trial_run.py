"""It tries its model out, with a backward pass, and only then wraps it. The ranks have their own seeds."""

import torch
import torch.distributed as dist
from common import (
    BUG,
    DTYPE,
    FEATURES,
    RANK,
    SEED,
    STEPS,
    WORLD,
    autocast,
    finish,
    regression_batch,
    share,
    squared_error,
)
from torch import nn

dist.init_process_group("gloo")
torch.manual_seed(SEED + RANK)
net = nn.Sequential(nn.Linear(FEATURES, 24), nn.Tanh(), nn.Linear(24, 3)).to(DTYPE)
net(regression_batch(99, size=5)[0]).sum().backward()
net.zero_grad()
net[2].reset_parameters()
model = nn.parallel.DistributedDataParallel(net)
if BUG == "reset_after_wrapping":
    net[2].reset_parameters()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for step in range(STEPS):
    inputs, targets = share(regression_batch(step))
    with autocast():
        loss = squared_error(model(inputs), targets)
    (loss / (WORLD if BUG == "divided_by_ranks" else 1)).backward()
    optimizer.step()
    optimizer.zero_grad()
finish()
