"""float16 with a gradient scaler. The scale grows until the third batch overflows, which is skipped."""

import torch
import torch.distributed as dist
from common import BUG, SEED, STEPS, finish, log, regression_batch, setting, share, squared_error
from nets import Regressor

dist.init_process_group("gloo")
torch.manual_seed(SEED)
model = torch.nn.parallel.DistributedDataParallel(Regressor())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=bool(setting("FUSED", 0)))
scaler = torch.amp.GradScaler("cpu", 256.0, growth_factor=2.0**20, backoff_factor=2.0**-20, growth_interval=2)

for step in range(STEPS + 1):
    inputs, targets = share(regression_batch(step))
    with torch.autocast("cpu", torch.float16):
        loss = squared_error(model(inputs), targets)
    scaled = scaler.scale(loss)
    (loss if BUG == "unscaled_loss_backward" else scaled).backward()
    if setting("CLIP", 1):
        if BUG != "clipped_while_scaled":
            scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.2)
    if BUG == "overflow_applied":
        optimizer.step()
    else:
        scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    log(step, loss)
finish()
