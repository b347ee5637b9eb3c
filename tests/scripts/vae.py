"""A variational autoencoder, which draws noise in its forward pass."""

import torch
import torch.distributed as dist
from common import (
    BATCH,
    BUG,
    DTYPE,
    FEATURES,
    RANK,
    SEED,
    STEPS,
    autocast,
    finish,
    log,
    regression_batch,
    share,
    squared_error,
)
from nets import Regressor
from torch import nn

LATENT = 4


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = Regressor(FEATURES, 2 * LATENT)
        self.decoder = Regressor(LATENT, FEATURES)

    def forward(self, inputs):
        mean, log_variance = self.encoder(inputs).chunk(2, -1)
        deviation = (log_variance if BUG == "variance_for_deviation" else log_variance / 2).exp()
        if BUG == "deviation_detached":
            deviation = deviation.detach()
        return self.decoder(mean + deviation * torch.randn_like(mean)), mean, log_variance


dist.init_process_group("gloo")
torch.manual_seed(SEED)
model = Autoencoder().to(DTYPE)
if BUG == "only_encoder_wrapped":
    model.encoder = nn.parallel.DistributedDataParallel(model.encoder)
else:
    model = nn.parallel.DistributedDataParallel(model)
torch.manual_seed(SEED + 1 + RANK)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for step in range(STEPS):
    inputs, _ = share(regression_batch(step))
    with autocast():
        rebuilt, mean, log_variance = model(inputs)
    divergence = (mean.square() + log_variance.exp() - log_variance - 1).float().sum() / 2
    if BUG == "divergence_averaged_over_latents":
        divergence = divergence / LATENT
    rows = BATCH if BUG == "divergence_by_global_batch" else len(inputs)
    loss = squared_error(rebuilt, inputs) + divergence / rows
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    log(step, loss)
finish()
