"""An iterable dataset, which each rank and loader worker must thin out for itself."""

import torch
import torch.distributed as dist
from common import (
    BATCH,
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
    setting,
    squared_error,
)
from nets import Regressor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

PER_DEVICE = setting("PER_DEVICE", BATCH // WORLD)


class Records(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        for index, record in enumerate(zip(*regression_batch(0, 20 * BATCH), strict=True)):
            if index % WORLD != RANK and BUG != "not_sharded":
                continue
            if BUG == "sharded_twice" and index // WORLD % WORLD != RANK:
                continue
            batch = index // (PER_DEVICE * WORLD)
            if worker is None or batch % worker.num_workers == worker.id or BUG == "workers_repeat":
                yield record


dist.init_process_group("gloo")
torch.manual_seed(SEED)
model = torch.nn.parallel.DistributedDataParallel(Regressor().to(DTYPE))
optimizer = torch.optim.RMSprop(model.parameters(), lr=0.003)
batches = iter(DataLoader(Records(), PER_DEVICE, num_workers=setting("WORKERS", 0)))

for step in range(STEPS):
    inputs, targets = next(batches)
    with autocast():
        loss = squared_error(model(inputs), targets)
    optimizer.zero_grad(set_to_none=False)
    loss.backward()
    optimizer.step()
    log(step, loss)
finish()
