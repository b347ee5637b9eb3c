"""A small language model, and the pieces that several plans share."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

VOCABULARY, WIDTH, HEAD = 23, 16, 4
DP = {"mesh": {"dp": 2}, "data_parallel": "dp"}


class Attention(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.dropout = dropout

    def attend(self, *qkv, **options):
        q, k, v = (each.unflatten(-1, (-1, HEAD)).transpose(1, 2) for each in qkv)
        mixed = F.scaled_dot_product_attention(
            q, k, v, dropout_p=self.dropout, **options or {"is_causal": True}
        )
        return self.out(mixed.transpose(1, 2).flatten(2))

    def forward(self, x):
        return self.attend(self.q(x), self.k(x), self.v(x))


class Mlp(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH)
        self.drop = nn.Dropout(dropout)

    def forward(self, x):
        return self.down(self.drop(self.act(self.up(x))))


class Block(nn.Module):
    def __init__(self, mlp, attention=0.0, residual=0.0):
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(WIDTH), Attention(attention)
        self.norm2, self.mlp, self.drop = nn.LayerNorm(WIDTH), mlp, nn.Dropout(residual)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.drop(self.mlp(self.norm2(x)))


class Lm(nn.Module):
    """A stage of a pipeline is this with some parts set to None."""

    def __init__(self, layers=2, mlp=Mlp, tied=False, **dropouts):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleDict({str(at): Block(mlp(), **dropouts) for at in range(layers)})
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        if tied:
            self.embed.weight = self.head.weight

    def forward(self, x, labels=None):
        x = self.embed(x) if self.embed else x
        for block in self.blocks.values():
            x = block(x)
        x = self.head(self.norm(x)) if self.head else x
        return x if labels is None else {"logits": x, "loss": cross_entropy(x, labels)}


def cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), **options)


def batch(rows=8, length=8):
    return torch.randint(VOCABULARY, (rows, length)), torch.randint(VOCABULARY, (rows, length))


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=1e-2)


def two_steps():
    return {"batches": [batch(), batch()], "optimizer": adam}


def fsdp(model, mesh, **options):
    for module in (*model.blocks.values(), model):
        fully_shard(module, mesh=mesh, **options)


def tensor_parallel(model, mesh):
    plan = {name: ColwiseParallel() for name in ("attention.[qkv]", "mlp.up")}
    for block in model.blocks.values():
        parallelize_module(
            block, mesh, plan | {name: RowwiseParallel() for name in ("attention.out", "mlp.down")}
        )


def summed(tensor, group=None):
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class _Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.going_back = backward
        return forward(x)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.going_back(gradient), None, None


def both_ways(x, forward=torch.clone, backward=torch.clone):
    return _Pair.apply(x, forward, backward)


def gathered(tensor, dim, group=None):
    parts = [
        torch.empty_like(tensor, memory_format=torch.contiguous_format)
        for _ in range(dist.get_world_size(group))
    ]
    dist.all_gather(parts, tensor.contiguous(), group=group)
    return torch.cat(parts, dim)


def own_part(tensor, dim, group=None):
    return tensor.chunk(dist.get_world_size(group), dim)[dist.get_rank(group)].clone()


def split_by_hand(mlp, reduce=summed, going_back=summed, adds_bias=True):
    """Tensor parallelism with plain slices and collectives."""
    for layer, name, dim in ((mlp.up, "weight", 0), (mlp.up, "bias", 0), (mlp.down, "weight", 1)):
        whole = getattr(layer, name)
        setattr(layer, name, nn.Parameter(own_part(whole.detach(), dim), whole.requires_grad))
    mlp.up.register_forward_pre_hook(lambda _, args: both_ways(args[0], backward=going_back))

    def down(x):
        total = both_ways(F.linear(x, mlp.down.weight), reduce)
        return total + mlp.down.bias if adds_bias else total

    mlp.down.forward = down
