"""Layers and a loss whose backward passes are written by hand, as those of fused kernels are."""

import math

import torch
import torch.distributed as dist
from common import BUG, DTYPE, SEED, STEPS, VOCAB, autocast, finish, log, share, token_batch
from nets import WIDTH
from torch import nn
from torch.autograd import Function
from torch.nn import functional

ACCUM, TILE = 2, 5


class Lookup(Function):
    @staticmethod
    def forward(ctx, tokens, table):
        ctx.save_for_backward(tokens)
        return table[tokens]

    @staticmethod
    def backward(ctx, gradient):
        adds = BUG != "repeated_tokens_overwrite"
        return None, torch.zeros(VOCAB, WIDTH).index_put_(ctx.saved_tensors, gradient.float(), adds)


class Gelu(Function):
    @staticmethod
    def forward(ctx, x):
        output = functional.gelu(x)
        ctx.save_for_backward(output if BUG == "output_saved_for_input" else x)
        return output

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].float()
        if BUG == "slope_of_quick_gelu":
            gate = (1.702 * x).sigmoid()
            return gradient * (gate + 1.702 * x * gate * (1 - gate))
        return gradient * (torch.special.ndtr(x) + x * (-x.square() / 2).exp() / math.sqrt(2 * math.pi))


class Normalise(Function):
    @staticmethod
    def forward(ctx, x):
        scale = (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        ctx.save_for_backward(x * scale, scale)
        return (x * scale).to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        output, scale = ctx.saved_tensors
        if BUG == "scale_held_constant":
            return gradient * scale
        return (gradient - output * (gradient * output).mean(-1, keepdim=True)) * scale


class Shift(Function):
    @staticmethod
    def forward(ctx, x, bias):
        return x + bias.to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        rows = len(gradient) // TILE * TILE if BUG == "last_tile_dropped" else len(gradient)
        return gradient, gradient[:rows].float().sum(0)


class CappedCrossEntropy(Function):
    CAP = 5.0

    @staticmethod
    def forward(ctx, logits, labels):
        capped = CappedCrossEntropy.CAP * (logits / CappedCrossEntropy.CAP).tanh()
        ctx.save_for_backward(capped, labels)
        return functional.cross_entropy(capped, labels)

    @staticmethod
    def backward(ctx, gradient):
        capped, labels = ctx.saved_tensors
        slope = (capped.softmax(-1) - functional.one_hot(labels, VOCAB)) / len(labels)
        if BUG != "cap_not_differentiated":
            slope = slope * (1 - (capped / CappedCrossEntropy.CAP).square())
        return slope if BUG == "incoming_gradient_ignored" else slope * gradient, None


class Layer(nn.Module):
    def __init__(self, function, weight=None):
        super().__init__()
        self.function = function
        self.weight = None if weight is None else nn.Parameter(weight)

    def forward(self, x):
        return self.function.apply(x, *self.parameters())


dist.init_process_group("gloo")
torch.manual_seed(SEED)
net = nn.Sequential(
    Layer(Lookup, torch.randn(VOCAB, WIDTH)),
    nn.Linear(WIDTH, WIDTH, bias=False),
    Layer(Shift, torch.randn(WIDTH) / 10),
    Layer(Gelu),
    Layer(Normalise),
    nn.Linear(WIDTH, VOCAB),
)
model = nn.parallel.DistributedDataParallel(net.to(DTYPE))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for step in range(STEPS):
    batch = share(token_batch(step))
    for micro_step in range(ACCUM):
        tokens, labels = share(batch, micro_step, ACCUM)
        with autocast():
            logits = model(tokens.flatten())
        loss = CappedCrossEntropy.apply(logits.float(), labels.flatten())
        (loss / ACCUM).backward()
    optimizer.step()
    optimizer.zero_grad()
    log(step, loss)
finish()
