"""Each rank updates one slice of a flat float32 copy of the weights, and then all gather the slices."""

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
    finish,
    log,
    regression_batch,
    share,
    squared_error,
)
from exchanges import Join, summed
from nets import Regressor
from torch.nn import functional

DECAY, LIMIT = 0.01, 0.25


def flatten(tensors, pad_in_front=False):
    flat = torch.cat([tensor.detach().float().flatten() for tensor in tensors])
    padding = -len(flat) % WORLD
    return functional.pad(flat, (padding, 0) if pad_in_front else (0, padding))


def own_gradient():
    flat = flatten([weight.grad for weight in weights], BUG == "gradient_padded_in_front") / WORLD
    if BUG == "remainder_dropped":
        flat[sum(sizes) // WORLD * WORLD :] = 0
    if BUG == "sliced_before_the_sum":
        return summed(flat.chunk(WORLD)[RANK])
    return summed(flat).chunk(WORLD)[RANK]


def clipped(gradient):
    if BUG == "norms_added":
        norm = summed(gradient.norm())
    elif BUG == "squares_averaged":
        norm = (summed(gradient.square().sum()) / WORLD).sqrt()
    else:
        norm = summed(gradient.square().sum()).sqrt()
    return gradient * (LIMIT / norm).clamp(max=1)


@torch.no_grad()
def gather_weights():
    flat = Join.apply(shard, 0)[: sum(sizes)]
    for weight, values in zip(weights, flat.split(sizes), strict=True):
        weight.copy_(values.view_as(weight))


dist.init_process_group("gloo")
torch.manual_seed(SEED)
model = Regressor().to(DTYPE)
weights = list(model.parameters())
sizes = [weight.numel() for weight in weights]
shard = torch.nn.Parameter(flatten(weights).chunk(WORLD)[RANK].clone())
is_decayed = flatten([torch.full_like(weight, weight.dim() > 1) for weight in weights])
is_decayed = is_decayed.chunk(WORLD)[0 if BUG == "decay_mask_not_offset" else RANK]
optimizer = torch.optim.SGD([shard], lr=0.1, momentum=0.9)

for step in range(STEPS):
    inputs, targets = share(regression_batch(step))
    with autocast():
        loss = squared_error(model(inputs), targets)
    loss.backward()
    gradient = clipped(own_gradient()) + DECAY * is_decayed * shard.detach()
    shard.grad = gradient if shard.grad is None else shard.grad + gradient
    if BUG == "gathered_before_the_step":
        gather_weights()
    optimizer.step()
    if BUG != "gathered_before_the_step":
        gather_weights()
    model.zero_grad()
    if BUG != "only_the_model_zeroed":
        optimizer.zero_grad()
    log(step, loss)
finish()
