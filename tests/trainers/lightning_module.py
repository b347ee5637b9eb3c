"""Lightning, with validation and a fixed batch per device. DEVICES=2 lets it start its own ranks."""

import lightning
import torch
from settings import BUG, PRECISION, SEED, WORLD, setting
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

DEVICES = setting("DEVICES", WORLD)


def samples(count):
    inputs = torch.randn(count, 7, generator=torch.Generator().manual_seed(SEED + count))
    return TensorDataset(inputs, inputs[:, :2].square())


class Stream(IterableDataset):
    def __iter__(self):
        return iter(samples(48))


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(7, 19), nn.SiLU())
        self.head = nn.Linear(19, 2)

    def loss(self, batch):
        inputs, targets = batch
        reduction = "sum" if BUG == "summed_loss" else "mean"
        return nn.functional.mse_loss(self.head(self.body(inputs)), targets, reduction=reduction)

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("validation_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW((self.body if BUG == "head_left_out" else self).parameters(), lr=0.02)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


lightning.seed_everything(SEED)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=DEVICES,
    strategy="ddp" if DEVICES > 1 else "auto",
    precision={"float32": "32-true", "autocast": "bf16-mixed", "bfloat16": "bf16-true"}[PRECISION],
    max_epochs=2,
    accumulate_grad_batches=2,
    gradient_clip_val=0.5,
    use_distributed_sampler=BUG != "no_sampler",
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
training = (
    DataLoader(Stream(), 4) if BUG == "stream_not_sharded" else DataLoader(samples(48), 4, shuffle=True)
)
trainer.fit(Regression(), training, DataLoader(samples(8), 4))
