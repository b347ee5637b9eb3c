"""Lightning: with `max_steps`, a run that resumes at an epoch's end adds a step to it, and skips an order."""

import tempfile

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment


def rows_seen(folder: str, checkpoint: str | None) -> list[tuple[int, int]]:
    seen = []

    class Model(lightning.LightningModule):
        def training_step(self, row: torch.Tensor) -> torch.Tensor:
            seen.append((self.current_epoch, int(row)))
            return self.weight * row

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters())

    model = Model()
    model.weight = torch.nn.Parameter(torch.ones(1))
    saving = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=8, callbacks=[saving], logger=False, plugins=LightningEnvironment()
    )
    sampler = torch.utils.data.DistributedSampler(range(4), num_replicas=1, rank=0)
    trainer.fit(model, torch.utils.data.DataLoader(range(4), sampler=sampler), ckpt_path=checkpoint)
    return seen


with tempfile.TemporaryDirectory() as folder:
    straight, resumed = rows_seen(folder, None), rows_seen(folder, f"{folder}/epoch=0.ckpt")
assert resumed == straight[4:], f"the epochs and rows are {resumed} instead of {straight[4:]}"
