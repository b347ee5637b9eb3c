"""The forward pass with its loss is one compiled function, and the optimizer's step is another."""

import torch
import torch.distributed as dist
from common import BUG, DTYPE, FEATURES, SEED, STEPS, autocast, finish, regression_batch, share, squared_error
from torch import nn

dist.init_process_group("gloo")
torch.manual_seed(SEED)
net = nn.Sequential(nn.Linear(FEATURES, 24), nn.Tanh(), nn.Linear(24, 3)).to(DTYPE)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)


@torch.compile(backend="aot_eager", fullgraph=True)
def loss_of(inputs, targets):
    with autocast():
        return squared_error(net(inputs), targets)


@torch.compile(backend="aot_eager")
def update():
    optimizer.step()


for step in range(STEPS):
    loss_of(*share(regression_batch(step))).backward()
    for parameter in net.parameters():
        if BUG != "one_step_not_reduced" or step != 1:
            dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)
    update()
    optimizer.zero_grad()
finish()
