"""DDP with the optimizer's state split over the ranks."""

import torch
import torch.distributed as dist
from common import BUG, DTYPE, SEED, STEPS, autocast, finish, log, regression_batch, share, squared_error
from nets import Regressor
from torch.distributed.optim import ZeroRedundancyOptimizer

dist.init_process_group("gloo")
torch.manual_seed(SEED)
model = torch.nn.parallel.DistributedDataParallel(Regressor().to(DTYPE))
algorithm = torch.optim.AdamW if BUG == "decay_by_default" else torch.optim.Adam
optimizer = ZeroRedundancyOptimizer(model.parameters(), algorithm, lr=0.02)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(
    optimizer.optim if BUG == "inner_optimizer_scheduled" else optimizer, 6
)
if BUG == "first_rate_skipped":
    schedule.step()

for step in range(STEPS):
    inputs, targets = share(regression_batch(step))
    with autocast():
        loss = squared_error(model(inputs), targets)
    loss.backward()
    (optimizer.optim if BUG == "inner_optimizer_stepped" else optimizer).step()
    (optimizer.optim if BUG == "own_part_zeroed" else optimizer).zero_grad()
    schedule.step()
    log(step, loss)
finish()
