"""ZeRO by hand. The optimizer reduces the gradients in its step; with FLAT=1 it has a flat part."""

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
    log,
    regression_batch,
    setting,
    share,
    squared_error,
)
from torch import nn
from torch.nn.utils import parameters_to_vector


def own_part(tensor):
    return tensor.view(-1).chunk(WORLD)[RANK]


def reduced(gradient):
    gradient = gradient.clone()
    if BUG != "not_reduced":
        dist.all_reduce(gradient, dist.ReduceOp.AVG)
    return own_part(gradient)


def gathered(part, whole):
    if BUG == "not_gathered":
        own_part(whole := whole.clone()).copy_(part)
        return whole
    dist.all_gather(parts := [torch.empty_like(part) for _ in range(WORLD)], part.contiguous())
    return torch.cat(parts).view_as(whole)


class ShardedMomentum(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            gradient = reduced(weight.grad)
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(gradient))
            momentum.lerp_(gradient, 0.5)
            weight.copy_(gathered(own_part(weight) - self.param_groups[0]["lr"] * momentum, weight))


dist.init_process_group("gloo")
torch.manual_seed(SEED)
model = nn.Sequential(nn.Linear(FEATURES, 24), nn.Tanh(), nn.Linear(24, 4)).to(DTYPE)
weights = list(model.parameters())
if setting("FLAT", 0):
    part = own_part(parameters_to_vector(weights).detach()).clone().requires_grad_()
    optimizer = torch.optim.AdamW([part], lr=0.01)
else:
    part, optimizer = None, ShardedMomentum(weights)

for step in range(STEPS):
    inputs, targets = share(regression_batch(step))
    with autocast():
        loss = squared_error(model(inputs)[:, :3], targets + RANK * (BUG == "other_loss"))
    loss.backward()
    if part is not None:
        part.grad = reduced(parameters_to_vector([weight.grad for weight in weights]))
    optimizer.step()
    if part is not None:
        with torch.no_grad():
            flat = gathered(part, parameters_to_vector(weights))
            for weight, values in zip(
                weights, flat.split([weight.numel() for weight in weights]), strict=True
            ):
                weight.copy_(values.view_as(weight))
    model.zero_grad()
    log(step, loss)
finish()
