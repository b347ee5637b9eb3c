"""Lightning's `Trainer`. With DATASET=iterable, the rows come from an `IterableDataset`."""

from collections.abc import Iterator
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from regression import Network, rows
from settings import ACCUM, CHECKPOINTS, MICRO_BATCH, PRECISION, RANKS, STEPS, setting
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, IterableDataset


class Stream(IterableDataset):
    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        return iter(rows())


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = Network()

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        features, targets = batch
        return mse_loss(self.network(features), targets)

    def configure_optimizers(self) -> dict[str, Any]:
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        interval = setting("INTERVAL", "step", "epoch")
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": interval}}


lightning.seed_everything(0)
if setting("DATASET", "list", "iterable") == "iterable":
    loader = DataLoader(Stream(), MICRO_BATCH)
else:
    loader = DataLoader(rows(), MICRO_BATCH, shuffle=setting("SAMPLER", "random", "sequential") == "random")
when = {"every_n_train_steps": 1} if setting("SAVE", "step", "epoch") == "step" else {"every_n_epochs": 1}
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=RANKS,
    strategy="ddp" if RANKS > 1 else "auto",
    plugins=TorchElasticEnvironment() if RANKS > 1 else LightningEnvironment(),
    precision={"fp32": "32-true", "autocast": "bf16-mixed", "bf16": "bf16-true"}[PRECISION],
    max_steps=STEPS,
    accumulate_grad_batches=ACCUM,
    gradient_clip_val=1.0,
    callbacks=[ModelCheckpoint(CHECKPOINTS, "latest", enable_version_counter=False, **when)]
    if CHECKPOINTS
    else [],
    enable_checkpointing=bool(CHECKPOINTS),
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(Regression(), loader, ckpt_path=next(CHECKPOINTS.glob("*.ckpt"), None) if CHECKPOINTS else None)
