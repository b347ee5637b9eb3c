"""A sound script, unless FAULTS names settings that double a gradient, as in `bias:ranks=2,A=1;weight:B=1`.

In the place of a weight, `refuse`, `crash` and `hang` end the run in those ways.
"""

import os
import sys
import time

import torch
import torch.distributed as dist

rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
settings = {f"{name}={value}" for name, value in {**os.environ, "ranks": ranks}.items()}
rules = [rule.split(":") for rule in os.environ.get("FAULTS", "").split(";") if rule]
faults = {fault for fault, needed in rules if set(needed.split(",")) <= settings}
with open("starts", "a") as starts:
    print(*sys.argv[1:], file=starts)
if "refuse" in faults:
    sys.exit("these settings do not fit")
if ranks > 1:
    dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Linear(4, 2)
wrapped = torch.nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
for name, weight in model.named_parameters():
    if name in faults:
        weight.register_hook(lambda gradient: 2 * gradient)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for rows in torch.randn(2, 4, 4):
    wrapped(rows.chunk(ranks)[rank]).square().mean().backward()
    if "crash" in faults:
        raise RuntimeError("a planted crash")
    while "hang" in faults and not os.path.exists("go on"):
        open("hanging", "w").close()
        time.sleep(0.1)
    optimizer.step()
    optimizer.zero_grad()
