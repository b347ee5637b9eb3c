"""Lightning: an epoch's short last step is divided by the full number of micro-batches."""

import lightning
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment

gradients = []


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, row: torch.Tensor) -> torch.Tensor:
        return (self.weight * row).mean()  # each row's gradient is 1, and so is any mean of them

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        gradients.append(self.weight.grad.item())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters())


trainer = lightning.Trainer(
    accelerator="cpu", max_epochs=1, accumulate_grad_batches=4, barebones=True, plugins=LightningEnvironment()
)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(5)))
assert gradients == [1, 1], f"the steps have the gradients {gradients}"
