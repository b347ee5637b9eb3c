"""`fully_shard` with torch.distributed.checkpoint. Its faults are torch's: BUG only sets one off."""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import BUG, DTYPE, SEED, autocast, finish, log, regression_batch, setting, share, squared_error
from nets import Regressor
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

STEPS, SAVE_AFTER = setting("STEPS", 7), 4
parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--resume", action="store_true")
arguments = parser.parse_args()


def state(steps_done):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "steps_done": steps_done}


def freeze_for(step):
    """The head rests in the third to fifth step."""
    model.head.requires_grad_(BUG != "frozen_when_saved" or step not in (2, 3, 4))


dist.init_process_group("gloo")
torch.manual_seed(SEED)
model = fully_shard(Regressor().to(DTYPE))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
start = 0
if arguments.resume:
    freeze_for(SAVE_AFTER)
    dcp.load(saved := state(0), checkpoint_id=arguments.out / "last")
    set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    start = saved["steps_done"]
elif BUG == "saved_before_training":
    dcp.save(state(0), checkpoint_id=arguments.out / "first")

for step in range(start, STEPS):
    freeze_for(step)
    inputs, targets = share(regression_batch(step))
    with autocast():
        loss = squared_error(model(inputs), targets)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    log(step, loss)
    if step + 1 == SAVE_AFTER:
        dcp.save(state(step + 1), checkpoint_id=arguments.out / "last")
        dist.barrier()
finish()
