"""An accelerate loop. With ZERO_GRAD=first it clears the gradients before forward, as many plain loops do."""

import itertools

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from regression import Network, rows
from settings import ACCUM, CHECKPOINTS, MICRO_BATCH, PRECISION, RANKS, STEPS, setting
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

ZERO_GRAD = setting("ZERO_GRAD", "last", "first")

precision = "bf16" if PRECISION == "autocast" else "no"
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=ACCUM, mixed_precision=precision)
set_seed(0)
model = Network()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
# As accelerate documents, a prepared scheduler advances once for each rank.
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda count: 0.9 ** (count / RANKS))
loader = DataLoader(rows(), MICRO_BATCH, shuffle=setting("SAMPLER", "random", "sequential") == "random")
model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)

steps_of_an_epoch = -(-len(loader) // ACCUM)
step = max((int(saved.name) for saved in CHECKPOINTS.iterdir()), default=0) if CHECKPOINTS else 0
if step:
    accelerator.load_state(CHECKPOINTS / str(step))
for epoch in itertools.count(step // steps_of_an_epoch):
    loader.set_epoch(epoch)
    done = step % steps_of_an_epoch * ACCUM
    for features, targets in accelerator.skip_first_batches(loader, done) if done else loader:
        with accelerator.accumulate(model):
            if ZERO_GRAD == "first":
                optimizer.zero_grad()
            accelerator.backward(mse_loss(model(features), targets))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            if ZERO_GRAD == "last":
                optimizer.zero_grad()
        if accelerator.sync_gradients:
            step += 1
            if CHECKPOINTS:
                accelerator.save_state(CHECKPOINTS / str(step))
            if step == STEPS:
                break
    if step == STEPS:
        break
accelerator.end_training()
