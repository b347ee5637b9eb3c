"""A student with a frozen stem, a frozen teacher and an averaged copy. EVALUATE is `all` or `first`."""

import copy

import torch
import torch.distributed as dist
from common import (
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
    share,
    squared_error,
)
from nets import Regressor

DECAY = 0.5**WORLD if BUG == "decay_per_rank" else 0.5


def evaluate():
    """Every rank that does so reads the whole validation set."""
    inputs, targets = regression_batch(900, 24)
    student.eval()
    with torch.set_grad_enabled(BUG == "validation_leaks"), autocast():
        errors = [squared_error(net(inputs), targets) for net in (student, averaged)]
    if BUG == "validation_leaks":
        errors[0].backward()
    student.train()
    print(f"validation: student {errors[0].item():.4f}, averaged {errors[1].item():.4f}")


dist.init_process_group("gloo")
torch.manual_seed(SEED + RANK if BUG == "teacher_seeded_by_rank" else SEED)
teacher = Regressor().to(DTYPE).requires_grad_(False).eval()
student = Regressor().to(DTYPE)
student.stem.requires_grad_(False)
if BUG == "frozen_bias_missed":
    student.stem.bias.requires_grad_(True)
model = torch.nn.parallel.DistributedDataParallel(student) if WORLD > 1 else student
averaged = copy.deepcopy(student).requires_grad_(False).eval()
if BUG == "average_shares_storage":
    averaged.load_state_dict(student.state_dict(), assign=True)
optimizer = torch.optim.AdamW([p for p in student.parameters() if p.requires_grad], lr=0.03)

evaluate()
for step in range(STEPS):
    if BUG == "thawed_without_optimizer" and step == 2:
        student.stem.requires_grad_(True)
    inputs, _ = share(regression_batch(step))
    with autocast():
        with torch.no_grad():
            taught, remembered = teacher(inputs), averaged(inputs)
        outputs = model(inputs)
    loss = squared_error(outputs, taught) + squared_error(outputs, remembered) / 2
    loss.backward()
    optimizer.step()
    student.zero_grad()
    if RANK == 0 or BUG != "averaged_on_first_rank":
        for mean, parameter in zip(averaged.parameters(), student.parameters(), strict=True):
            mean.lerp_(parameter.detach(), 1 - DECAY)
    log(step, loss)
    if step % 2 and (RANK == 0 or setting("EVALUATE", "all") == "all"):
        evaluate()
finish()
