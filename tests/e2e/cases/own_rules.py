"""A user's ops with their sharding rules, most with one wrong strategy. It does not import autotest."""

import os

import torch
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

B, S0, S1, P = Replicate(), Shard(0), Shard(1), Partial()


def defined(name, function, schema):
    def kernel(*args):
        return function(*args)

    op = torch.library.custom_op(f"mylib::{name}", kernel, mutates_args=(), schema=schema)
    op.register_fake(kernel)
    return op


def unless_mended(*strategies):
    return [] if os.environ.get("MENDED") else list(strategies)


AFFINE, ALONG = "(Tensor x, Tensor w, Tensor b) -> Tensor", "(Tensor x, int dim) -> Tensor"
affine = defined("affine", lambda x, w, b: x @ w + b, AFFINE)
sound_affine = defined("sound_affine", lambda x, w, b: x @ w + b, AFFINE)
scan = defined("scan", lambda x, dim: x.cumsum(dim), ALONG)
sound_scan = defined("sound_scan", lambda x, dim: x.cumsum(dim), ALONG)
square = defined("square", lambda x: x * x, "(Tensor x) -> Tensor")
cube = defined("cube", lambda x: x * x * x, "(Tensor x) -> Tensor")
slope = defined("slope", lambda x, gradient: 3 * x * x * gradient, "(Tensor x, Tensor gradient) -> Tensor")
broken = defined("broken", lambda x: x + 1, "(Tensor x) -> Tensor")
scaled = defined("scaled", lambda x, factor: x * factor + (factor > 1), "(Tensor x, float factor) -> Tensor")
cube.register_autograd(
    lambda ctx, gradient: slope(ctx.saved_tensors[0], gradient),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
ops = torch.ops.mylib
SOUND = [([B], [B, B, B]), ([S0], [S0, B, B]), ([S1], [B, S1, S0]), ([P], [S1, S0, P])]


@register_sharding(ops.affine.default)
def affine_rule(x, w, b):
    return SOUND[:3] + unless_mended(([P], [S1, S0, B]))


@register_sharding(ops.sound_affine.default)
def sound_affine_rule(x, w, b):
    return SOUND


@register_sharding(ops.scan.default)
def scan_rule(x, dim):
    return [([B], [B, None]), *(([Shard(d)], [Shard(d), None]) for d in range(x.ndim) if d != dim)]


@register_sharding(ops.sound_scan.default)
def sound_scan_rule(x, dim):
    return [([B], [B, None]), *(([Shard(d)], [Shard(d), None]) for d in range(x.ndim) if d != dim % x.ndim)]


@register_sharding([ops.square.default, ops.cube.default])
def power_rule(x):
    return [([B], [B]), ([S0], [S0]), *unless_mended(([Partial("max")], [Partial("max")]))]


@register_sharding(ops.slope.default)
def slope_rule(x, gradient):
    return [([B], [B, B]), *unless_mended(([B], [S0, S0]))]


@register_sharding(ops.broken.default)
def broken_rule(x):
    return [{}[0]] if x.placements[0].is_partial() else [([B], [B])]


@register_sharding(ops.scaled.default)
def scaled_rule(x, factor):
    """It is right, but DTensor leaves floats out of the cache's key."""
    return [([B], [B, None]), *[([P], [P, None])] * (factor <= 1)]
