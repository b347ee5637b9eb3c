"""Two models with an optimizer each. Odd steps are the critic's, and even steps the generator's."""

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
    generator,
    log,
    regression_batch,
    share,
)
from nets import Regressor
from torch.nn.functional import softplus
from torch.nn.parallel import DistributedDataParallel

NOISE = 6

dist.init_process_group("gloo")
torch.manual_seed(SEED + RANK)
forger = DistributedDataParallel(Regressor(NOISE, FEATURES).to(DTYPE))
critic = DistributedDataParallel(Regressor(FEATURES, 1).to(DTYPE))
critic_optimizer = torch.optim.Adam(critic.parameters(), lr=0.02, betas=(0.5, 0.99))
forger_optimizer = torch.optim.Adam(
    (critic if BUG == "both_hold_the_critic" else forger).parameters(), lr=0.01, betas=(0.5, 0.99)
)

for step in range(STEPS):
    real, _ = share(regression_batch(step))
    all_noise = torch.randn(BATCH, NOISE, generator=generator(500 + step)).to(DTYPE)
    [noise] = share([all_noise], 0 if BUG == "same_noise" else RANK)
    with autocast():
        fake = forger.module(noise) if BUG == "generator_unwrapped" else forger(noise)
        critic_loss = softplus(-critic(real).float()).mean() + softplus(critic(fake.detach()).float()).mean()
    if BUG != "critic_zeroed_too_early":
        critic.zero_grad()
    critic_loss.backward()
    critic_optimizer.step()
    critic.zero_grad()

    with autocast():
        scores = critic(fake).float()
    forger_loss = -softplus(scores).mean() if BUG == "saturating_loss" else softplus(-scores).mean()
    if BUG != "generator_not_zeroed":
        forger.zero_grad()
    forger_loss.backward()
    forger_optimizer.step()
    log(step, critic_loss + forger_loss)
finish()
