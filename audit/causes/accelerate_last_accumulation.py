"""accelerate: an epoch's short last step is divided by the full number of micro-batches."""

import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
model = torch.nn.Linear(1, 1)
model, loader = accelerator.prepare(model, torch.utils.data.DataLoader(torch.ones(5, 1)))
gradients = []
for row in loader:  # each row's gradient is 1, and so is any mean of them
    with accelerator.accumulate(model):
        accelerator.backward(model(row).mean())
    if accelerator.sync_gradients:
        gradients.append(model.bias.grad.item())
        model.zero_grad()
assert gradients == [1, 1], f"the steps have the gradients {gradients}"
