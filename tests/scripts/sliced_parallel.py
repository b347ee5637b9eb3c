"""Tensor parallelism with plain slices: a fused `qkv` in place of three layers, and a split vocabulary."""

import torch
import torch.distributed as dist
from collectives import all_reduce, total
from common import (
    BUG,
    DTYPE,
    RANK,
    SEED,
    STEPS,
    VOCAB,
    WORLD,
    autocast,
    cross_entropy,
    finish,
    log,
    setting,
    token_batch,
)
from nets import HEAD, WIDTH, Decoder, attend
from torch import nn
from torch.nn import functional

SMOOTHING = setting("SMOOTHING", 0.0)


def own_slice(whole, dim=0):
    parameter = nn.Parameter(whole.detach().chunk(WORLD, dim)[RANK].clone().contiguous())
    parameter.is_sliced = True
    return parameter


class ColumnLinear(nn.Module):
    """Several layers are fused into one."""

    def __init__(self, *layers):
        super().__init__()
        self.weight = self.fused([layer.weight for layer in layers])
        self.bias = None if layers[0].bias is None else self.fused([layer.bias for layer in layers])

    @staticmethod
    def fused(wholes):
        if BUG == "fused_before_slicing":
            return own_slice(torch.cat(wholes))
        return own_slice(torch.cat([whole.chunk(WORLD)[rank] for rank in range(WORLD) for whole in wholes]))

    def forward(self, x):
        x = all_reduce(x, forward=False, backward=BUG != "input_gradient_not_summed")
        return functional.linear(x, self.weight, self.bias)


class RowLinear(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.weight, self.bias = own_slice(layer.weight, 1), layer.bias

    def forward(self, x):
        if BUG == "bias_in_each_term":
            return all_reduce(functional.linear(x, self.weight, self.bias), forward=True, backward=False)
        term = functional.linear(x, self.weight)
        return all_reduce(term, forward=True, backward=BUG == "output_gradient_summed") + self.bias


class NormedAttention(nn.Module):
    """All heads share the weight of `query_norm`."""

    def __init__(self, attention):
        super().__init__()
        self.query_norm = nn.RMSNorm(HEAD, eps=1e-6)
        if WORLD == 1:
            self.query, self.key, self.value = attention.query, attention.key, attention.value
            self.out = attention.out
        else:
            self.qkv = ColumnLinear(attention.query, attention.key, attention.value)
            self.out = RowLinear(attention.out)

    def forward(self, x):
        if WORLD == 1:
            query, key, value = self.query(x), self.key(x), self.value(x)
        else:
            query, key, value = self.qkv(x).chunk(3, -1)
        query = self.query_norm(query.unflatten(-1, (-1, HEAD)).to(DTYPE)).flatten(2)
        head = query.shape[-1] // (WIDTH // HEAD) if BUG == "scale_from_local_width" else HEAD
        return self.out(attend(query, key, value, scale=head**-0.5))


def split_cross_entropy(logits, labels):
    """Each rank has the logits of its own words."""
    logits, own_labels = logits.float(), labels - RANK * logits.shape[-1]
    dist.all_reduce(largest := logits.detach().amax(-1, keepdim=True), dist.ReduceOp.MAX)
    logits = logits - largest
    is_label = own_labels[..., None] == torch.arange(logits.shape[-1])
    terms = torch.stack([logits.exp().sum(-1), (logits * is_label).sum(-1), logits.sum(-1) / VOCAB])
    partition, at_label, mean = all_reduce(terms, forward=True, backward=False)
    if BUG == "smoothed_over_own_words":
        mean = logits.mean(-1)
    return (partition.log() - (1 - SMOOTHING) * at_label - SMOOTHING * mean).mean()


def clip(parameters, limit):
    squares = {True: 0.0, False: 0.0}
    for parameter in parameters:
        squares[hasattr(parameter, "is_sliced")] += parameter.grad.float().square().sum()
    if WORLD > 1 and BUG != "clipped_by_shard":
        squares[True] = total(squares[True])
    if BUG == "replicas_counted_in_the_norm":
        squares[False] = total(squares[False])
    nn.utils.clip_grads_with_norm_(parameters, limit, sum(squares.values()).sqrt())


dist.init_process_group("gloo")
torch.manual_seed(SEED)
model = Decoder()
for block in model.blocks:
    block.attention = NormedAttention(block.attention)
    if WORLD > 1:
        block.mlp.up, block.mlp.down = ColumnLinear(block.mlp.up), RowLinear(block.mlp.down)
if WORLD > 1:
    model.head = ColumnLinear(model.head)
model.to(DTYPE)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for step in range(STEPS):
    tokens, labels = token_batch(step)
    with autocast():
        logits = model(tokens)
    if WORLD > 1:
        loss = split_cross_entropy(logits, labels)
    else:
        loss = cross_entropy(logits, labels, label_smoothing=SMOOTHING)
    loss.backward()
    if BUG != "norm_gradient_not_summed":
        for block in model.blocks:
            dist.all_reduce(block.attention.query_norm.weight.grad)
    clip(list(model.parameters()), 0.2)
    optimizer.step()
    optimizer.zero_grad()
    log(step, loss)
finish()
