"""Starts PROCESSES ranks of its own, which have no RANK in their environment."""

import tempfile

import torch
import torch.distributed as dist
from common import (
    BUG,
    DTYPE,
    RANK,
    SEED,
    STEPS,
    autocast,
    finish,
    regression_batch,
    setting,
    share,
    squared_error,
)
from nets import Regressor


def train(rank, ranks, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    torch.manual_seed(SEED)
    model = torch.nn.parallel.DistributedDataParallel(Regressor().to(DTYPE))
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)
    for step in range(STEPS):
        inputs, targets = share(
            regression_batch(step), RANK if BUG == "rank_from_environment" else rank, ranks
        )
        with autocast():
            loss = squared_error(model(inputs), targets)
        optimizer.zero_grad()
        (loss * len(inputs) if BUG == "summed_loss" else loss).backward()
        optimizer.step()
        if rank == 0:
            print(f"step {step + 1}: loss {loss.item():.5f}")
    finish()


if __name__ == "__main__":
    processes = setting("PROCESSES", 2)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (processes, folder), processes)
