"""Lightning: an `IterableDataset` is not split, so every rank trains on the same rows."""

from collections.abc import Iterator

import lightning
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment

rows = []


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self) -> Iterator[int]:
        return iter(range(4))


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def training_step(self, row: torch.Tensor) -> torch.Tensor:
        rows.append(self.all_gather(row).flatten().tolist())
        return self.weight * row

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters())


trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True, plugins=LightningEnvironment()
)
trainer.fit(Model(), torch.utils.data.DataLoader(Stream()))
assert all(one != other for one, other in rows), f"the two ranks' rows in each step are {rows}"
