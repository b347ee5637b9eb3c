"""torch.compile, which COMPILE puts inside or outside DDP, or off."""

import torch
import torch.distributed as dist
from common import (
    BUG,
    DTYPE,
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
from nets import Regressor
from torch.nn.parallel import DistributedDataParallel

COMPILE = setting("COMPILE", "inside")

dist.init_process_group("gloo")
torch.manual_seed(SEED)
regressor = Regressor().to(DTYPE)
inner = torch.compile(regressor, backend="aot_eager", fullgraph=True) if COMPILE == "inside" else regressor
model = wrapped = DistributedDataParallel(inner)
if COMPILE == "outside":
    model = torch.compile(regressor if BUG == "compiled_the_inner_model" else wrapped, backend="aot_eager")
optimizer = torch.optim.AdamW(regressor.parameters(), lr=0.01)

for step in range(STEPS):
    inputs, targets = share(regression_batch(step))
    with autocast():
        loss = squared_error(model(inputs), targets)
    (loss / WORLD if BUG == "divided_by_ranks" else loss).backward()
    optimizer.step()
    optimizer.zero_grad()
    log(step, loss)
finish()
