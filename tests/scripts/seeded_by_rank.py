"""Each rank draws windows of one text, by SOURCE=torch or numpy. LOSS is inside or outside the model."""

import numpy
import torch
import torch.distributed as dist
from common import (
    BUG,
    DTYPE,
    LENGTH,
    RANK,
    SEED,
    STEPS,
    VOCAB,
    WORLD,
    autocast,
    cross_entropy,
    finish,
    generator,
    log,
    setting,
)
from nets import Decoder

PER_DEVICE, ACCUM = 4, setting("ACCUM", 1)
TEXT = torch.randint(VOCAB, (200_000,), generator=generator(0))


class LanguageModel(Decoder):
    def forward(self, tokens, targets=None):
        logits = super().forward(tokens)
        return logits, None if targets is None else cross_entropy(logits, targets)


def seed_all(seed):
    torch.manual_seed(seed)
    numpy.random.seed(SEED if BUG == "numpy_seeded_alike" else seed)


def draw_batch():
    if setting("SOURCE", "torch") == "numpy":
        starts = numpy.random.randint(len(TEXT) - LENGTH, size=PER_DEVICE)
    else:
        starts = torch.randint(len(TEXT) - LENGTH, (PER_DEVICE,))
    windows = torch.stack([TEXT[start : start + LENGTH + 1] for start in starts])
    return windows[:, :-1], windows[:, 1:]


dist.init_process_group("gloo")
seed_all(SEED if BUG == "seeded_alike" else SEED + RANK)
model = torch.nn.parallel.DistributedDataParallel(LanguageModel().to(DTYPE))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, betas=(0.9, 0.95))

for step in range(STEPS):
    if BUG == "seed_is_step_plus_rank":
        seed_all(SEED + step + RANK)
    for group in optimizer.param_groups:
        group["lr"] = 0.01 * min(1, (step + 1) / 2)
    for micro_step in range(ACCUM):
        model.require_backward_grad_sync = micro_step == ACCUM - 1
        tokens, targets = draw_batch()
        with autocast():
            if setting("LOSS", "inside") == "inside":
                _, loss = model(tokens, targets)
            else:
                loss = cross_entropy(model(tokens)[0], targets)
        (loss / (ACCUM * WORLD if BUG == "divided_by_ranks" else ACCUM)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()
    log(step, loss)
finish()
