"""Lightning: a checkpoint has no random state, so a resumed run repeats the first epoch's order."""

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

    lightning.seed_everything(0)
    model = Model()
    model.weight = torch.nn.Parameter(torch.ones(1))
    saving = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=2, callbacks=[saving], logger=False, plugins=LightningEnvironment()
    )
    trainer.fit(model, torch.utils.data.DataLoader(range(8), shuffle=True), ckpt_path=checkpoint)
    return seen


with tempfile.TemporaryDirectory() as folder:
    straight, resumed = rows_seen(folder, None), rows_seen(folder, f"{folder}/epoch=0.ckpt")
assert resumed == straight[8:], (
    f"the second epoch is {resumed}, not {straight[8:]}; the first was {straight[:8]}"
)
