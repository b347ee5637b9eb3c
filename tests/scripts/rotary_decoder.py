"""A decoder as ported by hand: RMS norm, rotary positions, grouped queries, a window and a tied head."""

import torch
import torch.distributed as dist
from common import (
    BUG,
    DTYPE,
    LENGTH,
    SEED,
    STEPS,
    VOCAB,
    autocast,
    cross_entropy,
    finish,
    log,
    share,
    token_batch,
)
from nets import HEAD, WIDTH
from torch import nn
from torch.nn import functional

GROUPS, WINDOW = 2, 8


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        count = WIDTH - 1 if BUG == "unbiased_variance" else WIDTH
        variance = x.float().square().sum(-1, keepdim=True) / count
        return self.weight * (x * (variance + 1e-6).rsqrt()).to(x.dtype)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        base = 500_000 if BUG == "other_rotary_base" else 10_000
        angles = torch.arange(LENGTH)[:, None] * base ** -(torch.arange(0, HEAD, 2) / HEAD)
        self.register_buffer("cos", angles.cos().repeat(1, 2), persistent=False)
        self.register_buffer("sin", angles.sin().repeat(1, 2), persistent=False)

    def forward(self, x):
        first, second = (x[..., ::2], x[..., 1::2]) if BUG == "interleaved_pairs" else x.chunk(2, -1)
        return (x * self.cos + torch.cat([-second, first], -1) * self.sin).to(x.dtype)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(WIDTH, WIDTH, bias=False)
        self.key = nn.Linear(WIDTH, WIDTH // GROUPS, bias=False)
        self.value = nn.Linear(WIDTH, WIDTH // GROUPS, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.rotary = Rotary()

    def forward(self, x):
        query, key, value = (
            layer(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for layer in (self.query, self.key, self.value)
        )
        query, key = self.rotary(query), self.rotary(key)
        if BUG == "heads_tiled":
            key, value = key.repeat(1, GROUPS, 1, 1), value.repeat(1, GROUPS, 1, 1)
        else:
            key, value = key.repeat_interleave(GROUPS, 1), value.repeat_interleave(GROUPS, 1)
        distance = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
        is_past = distance >= (-1 if BUG == "sees_next_token" else 0)
        is_near = distance <= WINDOW if BUG == "window_one_too_wide" else distance < WINDOW
        mixed = functional.scaled_dot_product_attention(query, key, value, is_past & is_near)
        return self.out(mixed.transpose(1, 2).flatten(2))


class GatedFeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        gate, up = self.up(x).chunk(2, -1)
        activation = functional.gelu if BUG == "other_activation" else functional.silu
        return self.down(activation(gate) * up)


class RotaryDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        nn.init.normal_(self.embed.weight, std=0.2)
        self.attention_norm, self.attention = Norm(), Attention()
        self.mlp_norm, self.mlp = Norm(), GatedFeedForward()
        self.norm = Norm()

    def forward(self, tokens):
        x = self.embed(tokens)
        x = x + self.attention(self.attention_norm(x))
        normed = self.mlp_norm(x)
        x = (normed if BUG == "residual_after_norm" else x) + self.mlp(normed)
        head = self.embed.weight.detach() if BUG == "tied_head_detached" else self.embed.weight
        return functional.linear(self.norm(x), head)


dist.init_process_group("gloo")
torch.manual_seed(SEED)
model = nn.parallel.DistributedDataParallel(RotaryDecoder().to(DTYPE))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for step in range(STEPS):
    tokens, labels = share(token_batch(step))
    with autocast():
        loss = cross_entropy(model(tokens), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    log(step, loss)
finish()
