"""A mixture of experts, of which some get no token. PARALLEL=data uses DDP; `experts` spreads them out."""

import torch
import torch.distributed as dist
from collectives import all_reduce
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
from nets import WIDTH, FeedForward
from torch import nn

EXPERTS, ARE_SPREAD = 8, setting("PARALLEL", "data") == "experts"


def gather(rows):
    padded = nn.functional.pad(rows, (0, 0, RANK * len(rows), (WORLD - 1 - RANK) * len(rows)))
    return all_reduce(padded, forward=True, backward=True)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(FEATURES, WIDTH)
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.experts = nn.ModuleDict({str(index): FeedForward() for index in range(EXPERTS)})
        self.head = nn.Linear(WIDTH, 3)
        nn.init.constant_(self.router.bias[-1:], -8.0)  # so the last expert never gets a token

    def forward(self, inputs):
        x = self.stem(inputs)
        scores = self.router(x).float().softmax(-1)
        rows, (gates, choices) = (gather(x), gather(scores).max(-1)) if ARE_SPREAD else (x, scores.max(-1))
        mixed = 0 * rows * gates[:, None]  # keeps a rank whose experts are all idle in the backward pass
        for index, expert in self.experts.items():
            if (chosen := choices == int(index)).any():
                mixed[chosen] += gates[chosen, None] * expert(rows[chosen])
        if ARE_SPREAD:
            [mixed] = share([all_reduce(mixed, forward=True, backward=True)])
        return self.head(x + 4 * mixed.to(x.dtype)), scores


def imbalance(scores):
    load = scores.mean(0)
    if BUG != "balanced_on_each_rank":
        load = all_reduce(load, forward=True, backward=True) / WORLD
    return EXPERTS * load.square().sum()


def reduce_gradients():
    """An expert's gradient has the terms of all ranks already."""
    for name, parameter in model.named_parameters():
        is_expert = name.startswith("experts")
        if not is_expert and not (BUG == "router_not_reduced" and name.startswith("router")):
            dist.all_reduce(parameter.grad)
        if parameter.grad is not None and not (BUG == "experts_not_divided" and is_expert):
            parameter.grad /= WORLD


dist.init_process_group("gloo")
torch.manual_seed(SEED)
model = Mixture().to(DTYPE)
if ARE_SPREAD:
    for index in range(EXPERTS):
        if index % WORLD != RANK:
            del model.experts[str(index)]
else:
    model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for step in range(STEPS):
    inputs, targets = share(regression_batch(step))
    with autocast():
        outputs, scores = model(inputs)
    loss = squared_error(outputs, targets) + imbalance(scores)
    loss.backward()
    if ARE_SPREAD:
        reduce_gradients()
    optimizer.step()
    optimizer.zero_grad()
    log(step, loss)
finish()
