"""A convolutional net under DDP. Each rank has its own statistics, so one rank trains another model."""

import torch
import torch.distributed as dist
from common import (
    BATCH,
    BUG,
    DTYPE,
    RANK,
    SEED,
    STEPS,
    autocast,
    cross_entropy,
    finish,
    generator,
    log,
    setting,
    share,
)
from torch import nn

dist.init_process_group("gloo")
torch.manual_seed(SEED)
net = nn.Sequential(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Flatten(), nn.Linear(6 * 4 * 4, 5))
if BUG == "momentum_as_in_keras":
    net[1].momentum = 0.9
model = nn.parallel.DistributedDataParallel(net.to(DTYPE), broadcast_buffers=bool(setting("BROADCAST", 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-3)

for step in range(STEPS):
    images = torch.randn(BATCH, 3, 6, 6, generator=generator(step))
    images, labels = share([images.to(DTYPE), images[:, 0, 0, :5].argmax(-1)])
    if BUG == "channels_reversed":
        images = images.flip(1)
    with autocast():
        loss = cross_entropy(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    log(step, loss)
    if step == 1 and RANK == 0:
        if BUG != "evaluated_in_train_mode":
            net.eval()
        with torch.no_grad(), autocast():
            print("accuracy", (net(images).argmax(-1) == labels).float().mean().item())
        if BUG != "left_in_eval_mode":
            net.train()
finish()
