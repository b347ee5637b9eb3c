"""A sharding rule that is wrong only where its kernel gets an empty shard. It takes three ranks."""

import torch as plain
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from autotest import autotest, dual, random_tensor


@plain.library.custom_op("empty_shards::column_max", mutates_args=())
def column_max(x: plain.Tensor) -> plain.Tensor:
    return x.amax(0) if len(x) else x.new_full(x.shape[1:], 9)


@column_max.register_fake
def _(x):
    return x.new_empty(x.shape[1:])


@register_sharding(plain.ops.empty_shards.column_max.default)
def _(x):
    return [([Replicate()], [Replicate()]), ([Partial("max")], [Shard(0)])]


@autotest(n=4)
def test_column_max():
    dual(column_max)(random_tensor(2, requires_grad=False))
