"""Collectives with a backward pass, and helpers for the scripts that reduce their own gradients."""

import torch
import torch.distributed as dist
from common import RANK, WORLD


def summed(tensor):
    """A copy that holds the sum over the ranks, and has no gradient."""
    total = tensor.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total


class SumForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, term):
        return summed(term)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class SumBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, replica):
        return replica.clone()

    @staticmethod
    def backward(ctx, gradient):
        return summed(gradient)


class Join(torch.autograd.Function):
    """Joins the ranks' parts. Each part gets only its own rank's gradient."""

    @staticmethod
    def forward(ctx, part, dim):
        ctx.dim = dim
        parts = [part.new_empty(part.shape) for _ in range(WORLD)]
        dist.all_gather(parts, part.contiguous())
        return torch.cat(parts, dim)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.chunk(WORLD, ctx.dim)[RANK], None


def gather(part, dim=0):
    return SumBackward.apply(Join.apply(part, dim))


def sum_both_ways(term):
    return SumBackward.apply(SumForward.apply(term))


def sum_gradients(parameters):
    for parameter in parameters:
        dist.all_reduce(parameter.grad)


def squared_norm(parameters):
    return sum(weight.grad.float().square().sum() for weight in parameters if weight.grad is not None)
