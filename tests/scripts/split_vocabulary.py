"""Tensor parallelism by hand over words, heads and the MLP, with one shared key head and ALiBi."""

import torch
import torch.distributed as dist
from common import BUG, DTYPE, LENGTH, RANK, SEED, STEPS, VOCAB, WORLD, autocast, finish, log, token_batch
from exchanges import SumBackward, SumForward, sum_both_ways
from nets import HEAD, WIDTH
from torch import nn
from torch.nn import functional

HEADS, OWN_WORDS = WIDTH // HEAD, VOCAB // WORLD
FIRST_WORD = RANK * OWN_WORDS


def sliced(layer, dim):
    layer.weight = nn.Parameter(layer.weight.detach().chunk(WORLD, dim)[RANK].clone())
    return layer


def own_words(words):
    """The rows of this rank's table, and which of the words are in it."""
    is_own = (words >= FIRST_WORD) & (words < FIRST_WORD + OWN_WORDS)
    return torch.where(is_own, words - FIRST_WORD, 0), is_own


def distance_bias():
    heads = HEADS // WORLD if BUG == "slopes_of_own_heads" else HEADS
    slopes = 2 ** (-8 * torch.arange(1, heads + 1) / heads)
    if BUG != "slopes_of_own_heads":
        slopes = slopes.chunk(WORLD)[RANK]
    distance = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
    return (-slopes[:, None, None] * distance).masked_fill(distance < 0, -torch.inf)


def normalised(query):
    """By the root mean square over all heads."""
    square = query.float().square().mean(-1, keepdim=True)
    if BUG == "query_norm_summed_forward_only":
        square = SumForward.apply(square) / WORLD
    elif BUG != "query_norm_over_own_heads":
        square = sum_both_ways(square) / WORLD
    return (query * (square + 1e-6).rsqrt()).to(query.dtype)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = sliced(nn.Linear(WIDTH, WIDTH, bias=False), 0)
        self.key_value = nn.Linear(WIDTH, 2 * HEAD, bias=False)
        self.out = sliced(nn.Linear(WIDTH, WIDTH, bias=False), 1)

    def forward(self, x):
        query = normalised(self.query(SumBackward.apply(x))).unflatten(-1, (-1, HEAD)).transpose(1, 2)
        shared = self.key_value(x)
        if BUG != "shared_head_gradient_not_summed":
            shared = SumBackward.apply(shared)
        key, value = shared[:, None].chunk(2, -1)
        scores = query @ key.mT / HEAD**0.5 + distance_bias()
        mixed = scores.softmax(-1).to(value.dtype) @ value
        output = SumForward.apply(self.out(mixed.transpose(1, 2).flatten(2)))
        return output / WORLD if BUG == "heads_averaged" else output


class SplitDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = sliced(nn.Embedding(VOCAB, WIDTH), 0)
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.attention = Attention()
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.up = sliced(nn.Linear(WIDTH, 2 * WIDTH, bias=False), 0)
        self.down = sliced(nn.Linear(2 * WIDTH, WIDTH, bias=False), 1)
        self.norm = nn.LayerNorm(WIDTH)
        self.head = sliced(nn.Linear(WIDTH, VOCAB, bias=False), 0)

    def forward(self, tokens):
        rows, is_own = own_words(tokens)
        if BUG == "first_word_of_shard_lost":
            is_own &= tokens > FIRST_WORD
        x = self.embed(rows)
        if BUG != "foreign_words_not_masked":
            x = x.masked_fill(~is_own[..., None], 0)
        x = SumForward.apply(x)
        x = x + self.attention(self.attention_norm(x))
        term = self.down(functional.gelu(self.up(SumBackward.apply(self.mlp_norm(x)))))
        x = SumForward.apply(x + term) if BUG == "residual_before_the_sum" else x + SumForward.apply(term)
        return self.head(SumBackward.apply(self.norm(x)))


def split_cross_entropy(logits, labels):
    largest = logits.detach().amax(-1, keepdim=True)
    if BUG != "largest_logit_of_own_words":
        dist.all_reduce(largest, dist.ReduceOp.MAX)
    logits = logits - largest
    partition = logits.exp().sum(-1)
    if BUG != "partition_over_own_words":
        partition = SumForward.apply(partition)
    rows, is_own = own_words(labels)
    chosen = logits.gather(-1, rows[..., None]).squeeze(-1).masked_fill(~is_own, 0)
    return (partition.log() - SumForward.apply(chosen)).mean()


dist.init_process_group("gloo")
torch.manual_seed(SEED)
model = SplitDecoder().to(DTYPE)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for step in range(STEPS):
    tokens, labels = token_batch(step)
    with autocast():
        logits = model(tokens)
    loss = split_cross_entropy(logits.float(), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    log(step, loss)
finish()
