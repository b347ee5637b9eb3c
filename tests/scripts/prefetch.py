"""Windows at random places of one long text, each fetched between forward and backward of the one before.

The ranks share the micro-batches of a step out, and only the first evaluates.
"""

import torch
import torch.distributed as dist
from common import (
    BUG,
    DTYPE,
    LENGTH,
    RANK,
    SEED,
    VOCAB,
    WORLD,
    autocast,
    cross_entropy,
    finish,
    generator,
    setting,
)
from nets import Decoder

ACCUM = 4 // WORLD
text = torch.randint(VOCAB, (4096,), generator=generator(0))


def fetch():
    starts = torch.randint(len(text) - LENGTH - 1, (3, 1))
    return text[starts + torch.arange(LENGTH)], text[starts + torch.arange(LENGTH) + 1]


dist.init_process_group("gloo")
torch.manual_seed(SEED if BUG == "one_seed" else SEED + RANK)
net = Decoder(depth=1, dropout=setting("DROPOUT", 0.0)).to(DTYPE)
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

tokens, labels = fetch()
for step in range(5):
    if step == 0 and RANK == 0:
        with torch.no_grad():
            print([cross_entropy(net(inputs), due).item() for inputs, due in (fetch(), fetch())])
    for turn in range(ACCUM):
        model.require_backward_grad_sync = turn == ACCUM - 1
        with autocast():
            loss = cross_entropy(model(tokens), labels) / ACCUM
        tokens, labels = fetch()
        loss.backward()
        if BUG == "clipped_each_turn":
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
    optimizer.step()
    optimizer.zero_grad()
finish()
