"""Plans for `check_model`: right ones, and one for each planted fault."""

import os
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

from autotest import check_model, globaltest, sbp
from autotest import torch as dual_torch


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.act, self.down = (
            nn.LayerNorm(16),
            nn.Linear(16, 16),
            nn.ReLU(),
            nn.Linear(16, 16),
        )

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


@dataclass
class Output:
    logits: torch.Tensor
    loss: torch.Tensor


class Net(nn.Module):
    def __init__(self, tied=False):
        super().__init__()
        self.embed, self.blocks, self.head = (
            nn.Embedding(24, 16),
            nn.Sequential(Block(), Block()),
            nn.Linear(16, 24),
        )
        nn.init.normal_(self.embed.weight, std=0.3)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids):
        logits = self.head(self.blocks(self.embed(ids)))
        return Output(logits, nn.functional.cross_entropy(logits.flatten(0, 1), ids.roll(1, 1).flatten()))


def summed(tensor):
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total


class Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.going_back = backward
        return forward(x)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.going_back(gradient), None, None


def own_part(tensor, dim):
    return tensor.chunk(dist.get_world_size(), dim)[dist.get_rank()].clone()


def gathered(tensor):
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor.contiguous())
    return torch.cat(parts, 1)


class Column(nn.Module):
    def __init__(self, linear, going_back=summed):
        super().__init__()
        self.weight, self.bias = (nn.Parameter(own_part(each, 0)) for each in (linear.weight, linear.bias))
        self.going_back = going_back

    def forward(self, x):
        return nn.functional.linear(Collective.apply(x, torch.clone, self.going_back), self.weight, self.bias)


class Row(nn.Module):
    def __init__(self, linear, reduce=summed, bias_share=1):
        super().__init__()
        self.weight, self.bias = nn.Parameter(own_part(linear.weight, 1)), linear.bias
        self.reduce, self.bias_share = reduce, bias_share

    def forward(self, x):
        term = nn.functional.linear(x, self.weight)
        return Collective.apply(term, self.reduce, torch.clone) + self.bias * self.bias_share


class NormOnOwnTokens(nn.LayerNorm):
    def forward(self, x):
        own = Collective.apply(x, lambda each: own_part(each, 1), gathered)
        return Collective.apply(super().forward(own), gathered, lambda each: own_part(each, 1))


def megatron(column=(), row=()):
    """The options are for the second block."""

    def parallelize(model, mesh):
        for block, faulty in zip(model.blocks, (False, True), strict=True):
            block.up, block.down = Column(block.up, *column * faulty), Row(block.down, *row * faulty)

    return parallelize


def by_hand_in_sequence(model, mesh):
    model.blocks[0].norm.__class__ = NormOnOwnTokens


def sync_norms(model):
    for each in (
        model.blocks[0].norm.parameters() if isinstance(model.blocks[0].norm, NormOnOwnTokens) else ()
    ):
        dist.all_reduce(each.grad)


def in_sequence(model, mesh):
    plan = {
        "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "blocks.*.norm": SequenceParallel(),
        "blocks.*.up": ColwiseParallel(input_layouts=Shard(1)),
        "blocks.*.down": RowwiseParallel(output_layouts=Shard(1)),
        "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    parallelize_module(model, mesh, plan)


def ddp(model, mesh):
    model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    return DistributedDataParallel(model, process_group=mesh.get_group())


def fsdp(model, mesh):
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)


def ddp_with_sums(model, mesh):
    wrapped = ddp(model, mesh)

    def hook(_, bucket):
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])

    wrapped.register_comm_hook(None, hook)
    return wrapped


def wrong_dimension(model, mesh):
    megatron()(model, mesh)
    whole = gathered(model.blocks[1].down.weight.detach())
    model.blocks[1].down.weight = nn.Parameter(own_part(whole, 0).T.contiguous())


def untie(model, mesh):
    model.head.weight = nn.Parameter(model.head.weight.detach().clone())


def slightly_off(model, mesh):
    model.blocks[0].up.register_forward_hook(lambda _, __, output: output * 1.25)


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.5, momentum=0.9)


def sgd_by_rank(parameters):
    parameters = list(parameters)
    return torch.optim.SGD(
        [{"params": parameters[:-1]}, {"params": parameters[-1:], "lr": 1 + dist.get_rank()}], 1
    )


DP = {"mesh": {"dp": 2}, "data_parallel": "dp"}
STEPS = {"optimizer": sgd, "steps": 3}
RIGHT = {
    "megatron": (megatron(), STEPS | {"layouts": {"*.up.weight": sbp.split(0), "*.up": sbp.split(-1)}}),
    "sequence": (in_sequence, STEPS),
    "synced_norms": (by_hand_in_sequence, STEPS | {"before_step": sync_norms}),
    "ddp": (ddp, DP | {"optimizer": torch.optim.Adam, "steps": 3, "before_step": clip}),
    "fsdp": (fsdp, DP | STEPS | {"before_step": clip, "loss": lambda out: out.logits.square().mean()}),
}
FAULTY = {
    "no_all_reduce": (megatron(row=(torch.clone, 0.5)), {}),
    "no_all_reduce_in_backward": (megatron(column=(torch.clone,)), {}),
    "bias_on_every_rank": (megatron(row=(summed, 2)), {}),
    "sum_for_mean": (ddp_with_sums, DP),
    "unsynced_replicas": (lambda model, mesh: model, DP),
    "wrong_dimension": (wrong_dimension, {}),
    "stated_dimension": (megatron(), {"layouts": {"blocks.1.down.weight": sbp.split(0)}}),
    "unsynced_norms": (by_hand_in_sequence, {}),
    "frozen": (lambda model, mesh: model.blocks[0].up.requires_grad_(False) and None, {}),
    "untied": (untie, {}),
    "local_clipping": (megatron(), {"before_step": clip}),
    "fault_before_clipping": (megatron(column=(torch.clone,)), {"before_step": clip}),
    "a_quarter_off": (slightly_off, {}),
    "drifting_replicas": (ddp, DP | {"optimizer": sgd_by_rank}),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("plan", RIGHT | FAULTY)
@globaltest
def test_plan(plan, dtype):
    parallelize, options = (RIGHT | FAULTY)[plan]
    model = Net(tied=plan in ("untied", "ddp", "fsdp")).to(getattr(torch, dtype))
    check_model(model, parallelize, (torch.randint(24, (4, 6)),), **options)


@globaltest
def test_dual_torch_and_a_sharded_output():
    model = dual_torch.nn.Sequential(
        dual_torch.nn.Linear(4, 6), dual_torch.nn.Tanh(), dual_torch.nn.Linear(6, 5)
    )
    x, target = dual_torch.randn(4, 4), dual_torch.randn(4, 5)
    before = model[0].weight.reference.clone()
    check_model(model, lambda m, mesh: parallelize_module(m, mesh, {"2": ColwiseParallel()}), (x,), **STEPS)
    check_model(model, fully_shard_all, (x,), loss=lambda out: dual_torch.nn.functional.mse_loss(out, target))
    assert torch.equal(model[0].weight.reference, before)


def fully_shard_all(model, mesh):
    fully_shard(model, mesh=mesh)


@globaltest
def test_buffers():
    def freeze_statistics(model, mesh):
        model[1].momentum = 0.0

    check_model(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), freeze_statistics, (torch.randn(8, 4),))


@globaltest
def test_uncompared():
    def widen(model, mesh):
        model[0].register_forward_hook(lambda _, __, output: output[None, None])
        model[1].register_forward_pre_hook(lambda _, args: args[0][0, 0])
        parallelize_module(model[2], mesh, ColwiseParallel())

    check_model(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), widen, (torch.randn(8, 4),))


@pytest.mark.parametrize("how", ["raises", "exits"])
@globaltest
def test_one_rank_fails(how):
    def fail(*_):
        if dist.get_rank() == 1:
            raise KeyError("planted") if how == "raises" else os._exit(3)

    def parallelize(model, mesh):
        megatron()(model, mesh)
        model.blocks[1].act.register_forward_hook(fail)

    check_model(Net(), parallelize, (torch.randint(24, (4, 6)),))


BAD = {
    "mesh": {"mesh": {"dp": 2, "tp": 2}},
    "axis": {"mesh": {"tp": 2}, "data_parallel": "dp"},
    "batch": DP,
    "pattern": {"layouts": {"block.*": sbp.broadcast}},
    "loss": {"loss": lambda out: out.logits},
    "steps": {"steps": 0},
    "many_steps": {"steps": 10**12},
}


@pytest.mark.parametrize("name", BAD)
@globaltest
def test_bad_argument(name):
    check_model(Net(), megatron(), (torch.randint(24, (3, 6)),), **BAD[name])


@pytest.mark.parametrize("how", ["right", "scaled"])
@globaltest(min_ranks=4)
def test_two_axes(how):
    def parallelize(model, mesh):
        parallelize_module(
            model, mesh["tp"], {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}
        )
        fsdp(model, mesh["dp"])
        if how == "scaled":
            model.embed.register_forward_hook(lambda _, __, output: output * 2)

    check_model(
        Net(), parallelize, (torch.randint(24, (4, 6)),), mesh={"dp": 2, "tp": 2}, data_parallel="dp", **STEPS
    )


@globaltest(min_ranks=4)
def test_two_axes_with_spare_ranks():
    check_model(Net(), in_sequence, (torch.randint(24, (4, 6)),), mesh={"tp": 2})
