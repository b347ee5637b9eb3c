"""DDP on rows that each hold several documents, which must not see one another."""

import torch
import torch.distributed as dist
from common import (
    BATCH,
    BUG,
    DTYPE,
    IGNORED,
    LENGTH,
    SEED,
    STEPS,
    VOCAB,
    WORLD,
    autocast,
    cross_entropy,
    finish,
    generator,
    log,
    share,
    token_batch,
)
from exchanges import summed
from nets import HEAD, WIDTH, FeedForward
from torch import nn
from torch.nn import functional

COLUMNS = torch.arange(LENGTH)


class PackedDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.positions = nn.Embedding(LENGTH, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.project = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = FeedForward()
        self.head = nn.Linear(WIDTH, VOCAB)
        self.mask = None

    def forward(self, tokens, is_start):
        x = self.embed(tokens) + self.positions(positions_of(is_start))
        if self.mask is None or BUG != "mask_kept_from_first_batch":
            self.mask = mask_of(is_start)
        heads = self.project(self.norm(x)).unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        mask = self.mask.to(heads.dtype) if BUG == "mask_added_as_numbers" else self.mask
        x = x + self.out(functional.scaled_dot_product_attention(*heads, mask).transpose(1, 2).flatten(2))
        return self.head(x + self.mlp(x))


def positions_of(is_start):
    if BUG == "positions_run_on":
        return COLUMNS.expand_as(is_start)
    return COLUMNS - torch.where(is_start, COLUMNS, 0).cummax(1).values


def mask_of(is_start):
    documents = is_start.cumsum(1)
    if BUG == "boundaries_one_late":
        documents = documents - is_start.long()
    if BUG == "mask_of_first_row":
        documents = documents[:1]
    is_together = documents[:, None, :, None] == documents[:, None, None, :]
    if BUG == "attends_across_documents":
        is_together = torch.ones_like(is_together)
    return is_together.tril()


def packed_batch(step):
    tokens, _ = token_batch(step)
    is_start = torch.rand(BATCH, LENGTH, generator=generator(100 + step)) < 0.2
    is_start[:, 0] = True
    tokens, own_starts = share([tokens, is_start])
    is_start = is_start[: len(tokens)] if BUG == "boundaries_not_sharded" else own_starts
    labels = tokens if BUG == "next_document_predicted" else tokens.masked_fill(is_start, IGNORED)
    return tokens, is_start, functional.pad(labels[:, 1:], (0, 1), value=IGNORED)


dist.init_process_group("gloo")
torch.manual_seed(SEED)
model = nn.parallel.DistributedDataParallel(PackedDecoder().to(DTYPE))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for step in range(STEPS):
    tokens, is_start, labels = packed_batch(step)
    with autocast():
        loss = cross_entropy(model(tokens, is_start), labels, reduction="sum")
    loss = loss * WORLD / summed((labels != IGNORED).sum())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    log(step, loss)
finish()
