"""An accelerate loop with accumulation, over a shuffled loader. PER_DEVICE fixes the batch of each rank."""

import itertools

import torch
from accelerate import Accelerator
from common import (
    BATCH,
    BUG,
    DTYPE,
    PRECISION,
    SEED,
    STEPS,
    finish,
    generator,
    log,
    regression_batch,
    setting,
    squared_error,
)
from nets import Regressor
from torch.utils.data import DataLoader, TensorDataset

ACCUM = setting("ACCUM", 2)
accelerator = Accelerator(
    cpu=True, gradient_accumulation_steps=ACCUM, mixed_precision="bf16" if PRECISION == "autocast" else "no"
)
ranks = accelerator.num_processes

torch.manual_seed(SEED)
model = Regressor().to(DTYPE)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
# Once prepared, a schedule takes a step for each rank.
schedule = torch.optim.lr_scheduler.LinearLR(
    optimizer, 1.0, 0.1, 10 if BUG == "schedule_too_fast" else 10 * ranks
)
loader = DataLoader(
    TensorDataset(*regression_batch(0, 12 * BATCH)),
    setting("PER_DEVICE", BATCH // ranks // ACCUM),
    shuffle=True,
    generator=generator(1),
)
model, optimizer, schedule, prepared_loader = accelerator.prepare(model, optimizer, schedule, loader)
batches = loader if BUG == "loader_not_prepared" else prepared_loader

for micro_step, (inputs, targets) in enumerate(itertools.islice(batches, STEPS * ACCUM)):
    with accelerator.accumulate(model):
        forward = accelerator.unwrap_model(model) if BUG == "unwrapped_model" else model
        loss = squared_error(forward(inputs), targets)
        accelerator.backward(loss / ACCUM if BUG == "divided_again" else loss)
        if accelerator.sync_gradients or BUG == "clipped_each_micro_batch":
            accelerator.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    if accelerator.sync_gradients:
        log(micro_step // ACCUM, loss)
finish()
