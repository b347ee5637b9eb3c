"""DDP with a rate for each layer, a warm-up by samples seen, and clipping. An epoch has three steps."""

import torch
import torch.distributed as dist
from common import (
    BATCH,
    BUG,
    DTYPE,
    SEED,
    WORLD,
    autocast,
    finish,
    log,
    regression_batch,
    setting,
    share,
    squared_error,
)
from nets import Regressor

STEPS, EPOCH, WARMUP_SAMPLES, NOMINAL_BATCH = setting("STEPS", 6), 3, 4 * BATCH, 16
RATE, LAYER_DECAY, WEIGHT_DECAY, LIMIT = 0.2, 0.8, 5e-4, 0.25


def layer_groups():
    layers = [model.module.head, model.module.body, model.module.stem]
    groups = []
    for place, layer in enumerate(layers):
        depth = len(layers) - 1 - place if BUG == "layer_decay_reversed" else place
        rate = RATE * LAYER_DECAY**depth
        groups.append({"params": list(layer.parameters()), "lr": rate, "peak": rate})
    return groups


def warm_up(samples):
    for group in optimizer.param_groups:
        group["lr"] = group["lr" if BUG == "warmup_compounds" else "peak"] * min(1, samples / WARMUP_SAMPLES)


dist.init_process_group("gloo")
torch.manual_seed(SEED)
model = torch.nn.parallel.DistributedDataParallel(Regressor().to(DTYPE))
batch_size = BATCH // WORLD if BUG == "decay_scaled_by_own_batch" else BATCH
optimizer = torch.optim.SGD(
    layer_groups(),
    momentum=0.9,
    nesterov=BUG != "nesterov_dropped",
    weight_decay=WEIGHT_DECAY * batch_size / NOMINAL_BATCH,
)
clipped = model.parameters() if BUG == "clipped_from_a_spent_iterator" else list(model.parameters())
limit = LIMIT * WORLD if BUG == "limit_times_ranks" else LIMIT
samples = 0

for step in range(STEPS):
    if step % EPOCH == 0 and BUG == "momentum_cleared_each_epoch":
        optimizer.state.clear()
    inputs, targets = share(regression_batch(step))
    samples += len(inputs) if BUG == "own_samples_counted" else len(inputs) * WORLD
    warm_up(samples)
    with autocast():
        loss = squared_error(model(inputs), targets)
    loss.backward()
    if BUG != "clipped_after_the_step":
        torch.nn.utils.clip_grad_norm_(clipped, limit)
    optimizer.step()
    if BUG == "clipped_after_the_step":
        torch.nn.utils.clip_grad_norm_(clipped, limit)
    optimizer.zero_grad()
    log(step, loss)
finish()
