"""Lightning: a run that resumes within an epoch repeats the epoch's first rows, and loses its last."""

import tempfile

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment


def rows_seen(folder: str, checkpoint: str | None) -> list[int]:
    seen = []

    class Model(lightning.LightningModule):
        def training_step(self, row: torch.Tensor) -> torch.Tensor:
            seen.append(int(row))
            return self.weight * row

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters())

    model = Model()
    model.weight = torch.nn.Parameter(torch.ones(1))
    saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, callbacks=[saving], logger=False, plugins=LightningEnvironment()
    )
    trainer.fit(model, torch.utils.data.DataLoader(range(5)), ckpt_path=checkpoint)
    return seen


with tempfile.TemporaryDirectory() as folder:
    straight, resumed = rows_seen(folder, None), rows_seen(folder, f"{folder}/step=2.ckpt")
assert resumed == straight[2:], f"after step 2 it trains on the rows {resumed} instead of {straight[2:]}"
