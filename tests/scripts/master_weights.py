"""A bfloat16 model whose optimizer holds float32 copies of its weights."""

import torch
import torch.distributed as dist
from common import BUG, RANK, SEED, STEPS, WORLD, finish, log, regression_batch, share, squared_error
from nets import Regressor


def copies():
    return {parameter: parameter.detach().float().requires_grad_() for parameter in model.parameters()}


dist.init_process_group("gloo")
torch.manual_seed(SEED + RANK)
model = Regressor().bfloat16()
masters = copies()
for parameter in model.parameters():
    dist.broadcast(parameter.data, 0)
if BUG != "copied_before_broadcast":
    masters = copies()
optimizer = torch.optim.AdamW(masters.values(), lr=0.01)

for step in range(STEPS):
    inputs, targets = share(regression_batch(step))
    if BUG == "targets_broadcast":
        targets = targets[:, None]
    loss = squared_error(model(inputs.bfloat16()), targets)
    loss.backward()
    for parameter, master in masters.items():
        master.grad = parameter.grad.float() / (1 if BUG == "not_divided" else WORLD)
        dist.all_reduce(master.grad)
        if BUG == "masters_copied_each_step":
            master.data.copy_(parameter.data)
    optimizer.step()
    for parameter, master in masters.items():
        if BUG != "head_not_copied_back" or parameter is not model.head.weight:
            parameter.data.copy_(master)
    (optimizer if BUG == "only_masters_zeroed" else model).zero_grad()
    log(step, loss)
finish()
