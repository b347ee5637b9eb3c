"""accelerate: `zero_grad` acts only in a step's last micro-batch, so before forward it drops the others."""

import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
model = torch.nn.Linear(1, 1)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1))
before = model.bias.item()
for row in torch.ones(4, 1):  # each row's gradient is 1
    with accelerator.accumulate(model):
        optimizer.zero_grad()
        accelerator.backward(model(row).mean())
        optimizer.step()
update = before - model.bias.item()
assert abs(update - 1) < 1e-4, f"the update is {update:.2f} instead of 1"
