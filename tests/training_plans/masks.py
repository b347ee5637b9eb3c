"""Dropout, whose masks the plain side follows."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from autotest import check_model
from training_plans.nets import DP, Lm, Mlp, batch, fsdp, tensor_parallel, two_steps
from training_plans.registry import fault, mistake, right


def with_dropout():
    return Lm(mlp=functools.partial(Mlp, 0.2), attention=0.1, residual=0.3)


def seeded_by_rank(plan):
    def seeded(model, mesh):
        torch.manual_seed(torch.initial_seed() + 1 + dist.get_rank())
        return plan(model, mesh)

    return seeded


@right(words="dp: S(0), micro-batches: S(0)")
def each_rank_has_its_own_masks(dtype):
    check_model(with_dropout().to(dtype), seeded_by_rank(fsdp), micro_batches=2, **two_steps(), **DP)


@fault("random", "blocks.0.attention", "hold different shards, but drew the same random numbers")
def data_shards_share_a_mask(dtype):
    check_model(with_dropout().to(dtype), fsdp, batch(), **DP)


class OwnDropout(nn.Module):
    """It makes its mask in another way than torch does, from a generator for this rank."""

    def __init__(self, p, scale=None):
        super().__init__()
        self.p, self.scale = p, scale or 1 / (1 - p)
        self.generator = torch.Generator().manual_seed(torch.initial_seed() + dist.get_rank())

    def forward(self, x):
        return x * (torch.rand(x.shape, generator=self.generator) >= self.p) * self.scale


def split_with(dropout):
    def plan(model, mesh):
        tensor_parallel(model, mesh)
        for block in model.blocks.values():
            block.mlp.drop = dropout()

    return plan


def inside_and_after_the_mlp(dtype):
    return Lm(mlp=functools.partial(Mlp, 0.2), residual=0.3).to(dtype)


@right(words="tp: S(2)")
def shards_differ_and_replicas_agree(dtype):
    check_model(inside_and_after_the_mlp(dtype), split_with(lambda: OwnDropout(0.2)), **two_steps())


@fault("random", "blocks.0.mlp.drop", "along axis tp hold different shards")
def tensor_shards_share_a_mask(dtype):
    check_model(inside_and_after_the_mlp(dtype), tensor_parallel, batch())


@fault("replica", "blocks.0.drop", "hold replicas, but drew different random numbers")
def replicas_draw_their_own_masks(dtype):
    check_model(inside_and_after_the_mlp(dtype), seeded_by_rank(tensor_parallel), batch())


@fault("random", "blocks.0.mlp.drop", "draws bernoulli(0.5) instead")
def another_rate(dtype):
    check_model(inside_and_after_the_mlp(dtype), split_with(lambda: nn.Dropout(0.5)), batch())


@fault("random", "blocks.0.mlp.drop", "a mask keeps")
def another_rate_with_the_right_scale(dtype):
    check_model(inside_and_after_the_mlp(dtype), split_with(lambda: OwnDropout(0.5, 1.25)), batch())


@fault("value", "blocks.0.mlp.drop", "0.80 times the reference")
def kept_elements_are_not_scaled(dtype):
    check_model(inside_and_after_the_mlp(dtype), split_with(lambda: OwnDropout(0.2, 1)), batch())


def recomputed(model, **options):
    for block in model.blocks.values():
        block.mlp = checkpoint_wrapper(block.mlp, **options)
    return model


@right()
def masks_under_a_checkpoint(dtype):
    check_model(recomputed(with_dropout()).to(dtype), seeded_by_rank(fsdp), batch(), **DP)


@fault("gradient", "blocks.1.mlp.down.weight")
def checkpoint_draws_a_new_mask(dtype):
    def plan(model, mesh):
        fsdp(recomputed(model, preserve_rng_state=False), mesh)

    check_model(with_dropout().to(dtype), seeded_by_rank(plan), batch(), **DP)


@mistake(
    "Attention 'blocks.0.attention' draws random numbers, as active dropout does, and they cannot be seen"
)
def mask_in_a_fused_kernel(dtype):
    def plan(model, mesh):
        model.blocks["0"].attention.dropout = 0.0  # as far as can be seen

    check_model(with_dropout(), plan, batch())


@mistake("RReLU '1' draws random numbers")
def draw_that_cannot_be_followed(dtype):
    check_model(nn.Sequential(nn.Linear(4, 4), nn.RReLU()), lambda model, mesh: model, torch.randn(8, 4))
