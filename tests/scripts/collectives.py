"""A sum over the ranks, in forward, in backward or in both."""

import torch
import torch.distributed as dist


def total(tensor):
    tensor = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(tensor)
    return tensor


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, in_forward, in_backward):
        ctx.in_backward = in_backward
        return total(tensor) if in_forward else tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        return total(gradient) if ctx.in_backward else gradient, None, None


def all_reduce(tensor, *, forward, backward):
    return _Sum.apply(tensor, forward, backward)
