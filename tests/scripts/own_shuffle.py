"""Epochs that are shuffled by hand: once for each, anew in each step, by a sampler, or not at all."""

import random

import torch
import torch.distributed as dist
from common import (
    BATCH,
    BUG,
    DTYPE,
    RANK,
    SEED,
    WORLD,
    autocast,
    finish,
    generator,
    log,
    regression_batch,
    setting,
    squared_error,
)
from nets import Regressor
from torch.utils.data import DataLoader, Sampler, TensorDataset

ORDER, PER_EPOCH = setting("ORDER", "each_epoch"), 4
data = TensorDataset(*regression_batch(0, PER_EPOCH * BATCH))


def seed_of(epoch):
    return 0 if BUG == "one_seed" else epoch


class Shuffler(Sampler):
    def set_epoch(self, epoch):
        self.seed = seed_of(epoch)

    def __iter__(self):
        return iter(random.Random(self.seed).sample(range(len(data)), len(data))[RANK::WORLD])


def batches(epoch):
    if ORDER == "sampler":
        (sampler := Shuffler()).set_epoch(epoch)
        yield from DataLoader(data, BATCH // WORLD, sampler=sampler)
        return
    order = torch.arange(len(data))
    for step in range(PER_EPOCH):
        if ORDER == "each_step" or (ORDER == "each_epoch" and not step):
            order = torch.randperm(len(data), generator=generator(seed_of(epoch)))
        yield data[order.view(PER_EPOCH, BATCH)[step, RANK::WORLD]]


dist.init_process_group("gloo")
torch.manual_seed(SEED)
model = torch.nn.parallel.DistributedDataParallel(Regressor().to(DTYPE))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for epoch in range(2):
    with torch.no_grad():  # the same few samples each time, which is as it should be
        model(data[torch.randperm(len(data), generator=generator(9))[:8]][0])
    for step, (inputs, targets) in enumerate(batches(epoch), epoch * PER_EPOCH):
        with autocast():
            loss = squared_error(model(inputs), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        log(step, loss)
finish()
