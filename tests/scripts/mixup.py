"""Mixup by NumPy, a loss that is a module of its own, a frozen teacher, and a head that starts late."""

import copy

import numpy as np
import torch
import torch.distributed as dist
from common import BUG, DTYPE, RANK, SEED, WORLD, autocast, finish, regression_batch
from nets import Regressor
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class SoftTargets(torch.nn.Module):
    def forward(self, logits, targets):
        return -(targets * logits.float().log_softmax(1)).sum(1).mean()


dist.init_process_group("gloo")
torch.manual_seed(SEED + RANK)
numbers, net = np.random.default_rng([SEED, RANK]), Regressor().to(DTYPE)
early_copy = copy.deepcopy(net) if BUG == "teacher_before_broadcast" else None
model = torch.nn.parallel.DistributedDataParallel(net)
teacher = (early_copy or copy.deepcopy(net)).requires_grad_(False)
optimizer, criterion = torch.optim.AdamW(model.parameters(), lr=0.01), SoftTargets()
dataset = TensorDataset(*regression_batch(0, 80))

for step, (inputs, scores) in enumerate(DataLoader(dataset, 8, sampler=DistributedSampler(dataset))):
    own = numbers.beta(2, 2)
    inputs = own * inputs + (1 - own) * inputs.flip(0)
    own = 1 - own if BUG == "weights_swapped" else own
    targets = own * scores.softmax(1) + (1 - own) * scores.flip(0).softmax(1)
    with autocast():
        logits = model(inputs)
        loss = criterion(logits, targets) + (logits - teacher(inputs)).float().square().mean()
    (loss * (WORLD if BUG == "times_ranks" else 1)).backward()
    if step < 3 or BUG == "never_unfrozen":
        net.head.zero_grad()
    optimizer.step()
    optimizer.zero_grad()
finish()
