"""Data parallelism without a wrapper: broadcast, sum, divide, clip. BUCKET=1 sums one flat tensor."""

import torch
import torch.distributed as dist
from common import (
    BUG,
    DTYPE,
    FEATURES,
    RANK,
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
from torch import nn


class RandomFeatures(Regressor):
    def __init__(self):
        super().__init__()
        self.register_buffer("projection", torch.randn(FEATURES, FEATURES) / 3)

    def forward(self, x):
        return super().forward(x @ self.projection)


def average(gradient):
    if BUG == "summed_on_first_rank":
        dist.reduce(gradient, 0)
    elif BUG == "sent_in_bfloat16":
        dist.all_reduce(rounded := gradient.bfloat16())
        gradient.copy_(rounded)
    elif BUG == "result_dropped":
        dist.all_reduce(gradient.clone())
    else:
        dist.all_reduce(gradient)
    gradient /= {"not_divided": 1, "divided_twice": WORLD**2}.get(BUG, WORLD)


def average_gradients():
    gradients = [p.grad for p in model.parameters() if BUG != "bias_left_out" or p is not model.head.bias]
    if setting("BUCKET", 0):
        average(bucket := nn.utils.parameters_to_vector(gradients))
        for gradient, part in zip(gradients, bucket.split([g.numel() for g in gradients]), strict=True):
            gradient.copy_(part.view_as(gradient))
    else:
        for gradient in gradients:
            average(gradient)


def clip():
    if BUG == "clipped_by_value":
        nn.utils.clip_grad_value_(model.parameters(), 0.2)
    elif BUG == "clipped_tensor_by_tensor":
        for parameter in model.parameters():
            nn.utils.clip_grad_norm_(parameter, 0.2)
    else:
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)


dist.init_process_group("gloo")
torch.manual_seed(SEED + RANK)
model = RandomFeatures().to(DTYPE)
if BUG != "weights_not_broadcast":
    for parameter in model.parameters():
        dist.broadcast(parameter.data, 0)
if BUG != "buffer_not_broadcast":
    dist.broadcast(model.projection, 0)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9, nesterov=True)

for step in range(STEPS):
    inputs, targets = share(regression_batch(step))
    if BUG == "targets_of_first_rank":
        targets = regression_batch(step)[1][: len(inputs)]
    optimizer.zero_grad()
    with autocast():
        loss = squared_error(model(inputs), targets)
    loss.backward()
    if BUG == "clipped_first":
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
    if BUG != "one_step_not_reduced" or step != 2:
        average_gradients()
    if setting("CLIP", 1):
        clip()
    optimizer.step()
    log(step, loss)
finish()
