"""DDP that saves to --out, and goes on from there with --resume. An epoch has three steps."""

import argparse
import itertools
from pathlib import Path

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
    log,
    regression_batch,
    setting,
    squared_error,
)
from nets import Regressor
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

STEPS, SAVE_EVERY = setting("STEPS", 8), setting("SAVE_EVERY", 2)
parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--resume", action="store_true")
arguments = parser.parse_args()


def save(steps_done):
    dist.all_gather_object(random_states := [None] * WORLD, torch.get_rng_state())
    if RANK == 0:
        state = {
            "steps_done": steps_done,
            "model": (model if BUG == "prefix_in_the_keys" else model.module).state_dict(),
            "optimizer": optimizer.state_dict(),
            "schedule": schedule.state_dict(),
            "random": random_states,
            "average": average and average.state_dict(),
        }
        torch.save(state, arguments.out / "unfinished.pt")
        (arguments.out / "unfinished.pt").replace(arguments.out / "last.pt")
    dist.barrier()


def load():
    state = torch.load(arguments.out / "last.pt")
    if RANK == 0 or BUG != "loaded_on_first_rank":
        model.module.load_state_dict(state["model"], strict=False)
    for moments in state["optimizer"]["state"].values():
        if BUG == "step_count_lost":
            moments["step"].zero_()
        if BUG == "moments_saved_in_bfloat16":
            moments["exp_avg"] = moments["exp_avg"].bfloat16()
    if BUG == "moments_lost":
        state["optimizer"]["state"].clear()
    optimizer.load_state_dict(state["optimizer"])
    if BUG == "rate_from_the_settings":
        optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"]
    if BUG != "schedule_lost":
        schedule.load_state_dict(state["schedule"])
    if BUG != "random_state_lost":
        torch.set_rng_state(state["random"][RANK % len(state["random"])])
    if average and BUG != "average_lost":
        average.load_state_dict(state["average"])
    return state["steps_done"]


def batches(start):
    first_epoch, done = divmod(start + 1 if start and BUG == "one_batch_skipped" else start, len(loader))
    for epoch in itertools.count(0 if BUG == "order_of_first_epoch" else first_epoch):
        sampler.set_epoch(epoch)
        yield from itertools.islice(loader, 0 if BUG == "epoch_begun_again" else done, None)
        done = 0


dist.init_process_group("gloo")
torch.manual_seed(SEED + RANK)
dataset = TensorDataset(*regression_batch(0, 3 * BATCH))
sampler = DistributedSampler(dataset, seed=SEED)
# Without a generator of its own, each new iterator would draw from the one that dropout uses.
loader = DataLoader(dataset, BATCH // WORLD, sampler=sampler, generator=torch.Generator())
model = torch.nn.parallel.DistributedDataParallel(Regressor(dropout=setting("DROPOUT", 0.0)).to(DTYPE))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (1 + step) ** -0.5)
average = torch.optim.swa_utils.AveragedModel(model.module) if setting("AVERAGE", 0) else None
start = load() if arguments.resume else 0

for step, (inputs, targets) in zip(range(start, STEPS), batches(start), strict=False):
    with autocast():
        loss = squared_error(model(inputs), targets)
    loss.backward()
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
    if average and RANK == 0:  # it is only saved, and never called
        average.update_parameters(model.module)
    log(step, loss)
    if (step + 1) % SAVE_EVERY == 0:
        save(step + 1)
finish()
