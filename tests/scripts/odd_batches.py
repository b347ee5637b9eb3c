"""Sequences of several lengths, in batches that are no plain table with a row for each sample.

FORM is `bags` (end to end, with offsets), `time_first`, `padded` (with dropout in attention), `masked` (some
tokens are replaced at random) or `prompts` (each rank also encodes the prompts of all classes). Each
epoch begins with a look at one batch.
"""

import torch
import torch.distributed as dist
from common import BUG, DTYPE, RANK, SEED, VOCAB, WORLD, autocast, cross_entropy, finish, generator, setting
from nets import WIDTH, Attention
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

FORM, CLASSES = setting("FORM", "bags"), 3
draws = generator(0)
sequences = [torch.randint(1, VOCAB, (3 + number % 7,), generator=draws) for number in range(32)]
prompts = torch.randint(1, VOCAB, (CLASSES, 9), generator=draws)


def collate(rows):
    labels = torch.stack([row[0] % CLASSES for row in rows])
    if FORM == "masked":
        rows = [row.masked_fill(torch.rand(len(row)) < 0.3, 1) for row in rows]
    if FORM == "bags":
        return (torch.cat(rows), torch.tensor([0, *map(len, rows[:-1])]).cumsum(0)), labels
    return (pad_sequence(rows, batch_first=FORM != "time_first"),), labels


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH, padding_idx=0)
        self.attention = Attention(dropout=0.2) if FORM == "padded" else nn.Identity()
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, tokens, offsets=None):
        if offsets is not None:
            return self.head(nn.functional.embedding_bag(tokens, self.embed.weight, offsets))
        vectors = self.attention(self.embed(tokens)) * (tokens > 0)[..., None]
        return self.head(vectors.sum(0 if FORM == "time_first" else 1))


dist.init_process_group("gloo")
torch.manual_seed(SEED)
model = nn.parallel.DistributedDataParallel(Encoder().to(DTYPE))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
sampler = DistributedSampler(sequences)
loader = DataLoader(sequences, batch_size=8, sampler=sampler, collate_fn=collate)

for epoch in range(2):
    print("batches of", len(next(iter(loader))[1]))
    sampler.set_epoch(0 if BUG == "epoch_not_set" else epoch)
    for inputs, labels in loader:
        with autocast():
            logits = model(*inputs)
            if FORM == "prompts":
                logits = logits @ model(prompts).T
        labels = labels.roll(1) if BUG == "labels_rolled" and RANK else labels
        (cross_entropy(logits, labels) * (WORLD if BUG == "times_ranks" else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
finish()
