"""Each rank holds a part of every sequence, and gathers the keys and the token before its part."""

import torch
import torch.distributed as dist
from common import (
    BUG,
    DTYPE,
    IGNORED,
    LENGTH,
    RANK,
    SEED,
    STEPS,
    VOCAB,
    WORLD,
    autocast,
    cross_entropy,
    finish,
    log,
    token_batch,
)
from exchanges import Join, gather, sum_gradients, summed
from nets import HEAD, WIDTH, FeedForward
from torch import nn
from torch.nn import functional

POSITIONS = torch.arange(LENGTH)
OWN = POSITIONS.chunk(WORLD)[RANK]


def rotated(heads, positions):
    angles = positions[:, None] * 10000 ** (-torch.arange(0, HEAD, 2) / HEAD)
    first, second = heads.chunk(2, -1)
    halves = [first * angles.cos() - second * angles.sin(), first * angles.sin() + second * angles.cos()]
    return torch.cat(halves, -1).to(heads.dtype)


def previous_tokens(x):
    ends = gather(x[:, -1:].detach() if BUG == "halo_detached" else x[:, -1:], 1)
    halos = ends.roll(1, 1) if BUG == "halo_wraps_around" else functional.pad(ends, (0, 0, 1, 0))
    sender = 0 if BUG == "halo_of_zeros" else RANK
    return torch.cat([halos[:, sender, None], x[:, :-1]], 1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        query, key, value = self.project(x).unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        join = Join.apply if BUG == "key_gradients_not_returned" else gather
        key, value = join(torch.stack([key, value]), 3)
        key = rotated(key, OWN.repeat(WORLD) if BUG == "gathered_keys_at_own_positions" else POSITIONS)
        query_positions = POSITIONS[: len(OWN)] if BUG == "mask_not_offset" else OWN
        is_seen = query_positions[:, None] >= POSITIONS
        mixed = functional.scaled_dot_product_attention(rotated(query, OWN), key, value, is_seen)
        return self.out(mixed.transpose(1, 2).flatten(2))


class ShiftedDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.mix = nn.Linear(2 * WIDTH, WIDTH)
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.attention = Attention()
        self.mlp = FeedForward()
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, tokens):
        x = self.embed(tokens)
        x = x + self.mix(torch.cat([x, previous_tokens(x)], -1))
        x = x + self.attention(self.attention_norm(x))
        return self.head(x + self.mlp(x))


def shifted(labels):
    return functional.pad(labels[:, 1:], (0, 1), value=IGNORED)


dist.init_process_group("gloo")
torch.manual_seed(SEED)
model = ShiftedDecoder().to(DTYPE)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for step in range(STEPS):
    tokens, labels = token_batch(step, ragged=True)
    columns = POSITIONS[: len(OWN)] if BUG == "labels_of_first_part" else OWN
    labels = shifted(labels[:, columns]) if BUG == "shifted_after_the_split" else shifted(labels)[:, columns]
    with autocast():
        loss = cross_entropy(model(tokens[:, OWN]), labels, reduction="sum")
    loss = loss / summed((labels != IGNORED).sum())
    loss.backward()
    sum_gradients(model.parameters())
    if BUG == "parts_averaged_like_replicas":
        for parameter in model.parameters():
            parameter.grad /= WORLD
    optimizer.step()
    optimizer.zero_grad()
    log(step, summed(loss))
finish()
