"""Plans that rename, fuse, interleave, transpose, pad or flatten weights."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

from autotest import check_model
from training_plans.nets import (
    DP,
    HEAD,
    VOCABULARY,
    Attention,
    Block,
    Lm,
    batch,
    both_ways,
    gathered,
    own_part,
    summed,
    tensor_parallel,
    two_steps,
)
from training_plans.registry import fault, right

PROBED = "element by element"


class FusedAttention(Attention):
    """One transposed weight has this rank's heads, each with its q, k and v side by side."""

    def __init__(self, plain, mesh):
        nn.Module.__init__(self)
        for name in ("weight", "bias"):
            heads = [
                own_part(getattr(each, name).detach(), 0).unflatten(0, (-1, HEAD))
                for each in (plain.q, plain.k, plain.v)
            ]
            fused = torch.stack(heads, 1).flatten(0, 2)
            setattr(self, f"qkv_{name}", nn.Parameter(fused.transpose(0, -1).contiguous()))
        self.out, self.dropout = parallelize_module(plain.out, mesh, RowwiseParallel()), 0.0

    def forward(self, x):
        fused = (both_ways(x, backward=summed) @ self.qkv_weight + self.qkv_bias).unflatten(-1, (-1, 3, HEAD))
        return self.attend(*(each.flatten(2) for each in fused.unbind(3)))


def fuse(model, mesh):
    for block in model.blocks.values():
        block.attention = FusedAttention(block.attention, mesh)


def with_zero_biases(model):
    """No value tells where such a bias has gone."""
    for name, each in model.named_parameters():
        if name.endswith("bias"):
            nn.init.zeros_(each)
    return model


@right(words=PROBED)
def fused_interleaved_and_transposed(dtype):
    check_model(with_zero_biases(Lm()).to(dtype), fuse, **two_steps())


@fault("gradient", "blocks.1.attention.v.bias", "2.00 times the reference")
def one_third_of_a_fused_gradient(dtype):
    def plan(model, mesh):
        fuse(model, mesh)
        factors = torch.tensor([1, 1, 2]).repeat_interleave(HEAD).repeat(2)
        model.blocks["1"].attention.qkv_bias.register_hook(lambda gradient: gradient * factors)

    check_model(with_zero_biases(Lm()).to(dtype), plan, batch())


def split_gate_and_up(dtype, order):
    """The plain model has the fused layer, so its output is compared, with its columns in another order."""

    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate_up, self.down = nn.Linear(16, 32), nn.Linear(16, 16)

        def forward(self, x):
            gate, up = self.gate_up(x).chunk(2, -1)
            return self.down(F.silu(gate) * up)

    def plan(model, mesh):
        mlp = model.blocks["0"].mlp
        for name, each in list(mlp.gate_up.named_parameters()):
            own = [own_part(half, 0) for half in each.detach().chunk(2)]
            setattr(mlp.gate_up, name, nn.Parameter(torch.cat(own[::order])))
        mlp.gate_up.register_forward_pre_hook(lambda _, args: both_ways(args[0], backward=summed))
        parallelize_module(mlp.down, mesh, RowwiseParallel())

    check_model(with_zero_biases(Lm(1, Gated)).to(dtype), plan, **two_steps())


@right(words="dimension 2 in another order")
def fused_in_the_plain_model(dtype):
    split_gate_and_up(dtype, 1)


@fault("value", "blocks.0.mlp.down")
def gate_and_up_change_places(dtype):
    split_gate_and_up(dtype, -1)


class PaddedHead(nn.Module):
    def __init__(self, linear, rows=VOCABULARY):
        super().__init__()
        self.table = nn.Parameter(own_part(F.pad(linear.weight.detach()[:rows], (0, 0, 0, 24 - rows)), 0))
        self.register_buffer("rest", F.pad(linear.weight.detach()[rows:], (0, 0, rows, 0)))

    def forward(self, x):
        own = both_ways(x, backward=summed) @ self.table.T
        whole = both_ways(own, lambda each: gathered(each, -1), lambda each: own_part(each, -1))
        return whole[..., :VOCABULARY] + x @ self.rest.T


@right(words=PROBED)
def padded_vocabulary(dtype):
    check_model(
        Lm().to(dtype), lambda model, mesh: setattr(model, "head", PaddedHead(model.head)), **two_steps()
    )


@fault("gradient", "head.weight", "no rank was found to hold 16 of its 368 elements")
def last_row_is_never_trained(dtype):
    check_model(
        Lm().to(dtype), lambda model, mesh: setattr(model, "head", PaddedHead(model.head, 22)), batch()
    )


def flattened(**options):
    policy = ModuleWrapPolicy({Block})
    return lambda model, mesh: FullyShardedDataParallel(
        model, device_id=torch.device("cpu"), auto_wrap_policy=policy, **options
    )


@right(words=PROBED)
def flat_parameters(dtype):
    check_model(Lm(tied=True).to(dtype), flattened(), micro_batches=2, **two_steps(), **DP)


@right(words=PROBED)
def views_of_flat_parameters(dtype):
    check_model(Lm().to(dtype), flattened(use_orig_params=True), **two_steps(), **DP)


@fault("gradient", "blocks.0.mlp.down.bias")
def one_element_of_a_flat_gradient(dtype):
    def plan(model, mesh):
        wrapped = flattened()(model, mesh)
        last = torch.tensor([-1])
        model.blocks["0"]._flat_param.register_hook(lambda each: each.index_put((last,), each.new_ones(())))
        return wrapped

    check_model(Lm().to(dtype), plan, batch(), **DP)


class Renamed(nn.Module):
    def __init__(self, norm, reduce):
        super().__init__()
        self.scale, self.shift = (nn.Parameter(each.detach().clone()) for each in (norm.weight, norm.bias))
        for each in (self.scale, self.shift) if reduce else ():
            each.register_hook(lambda gradient: summed(gradient) / 2)

    def forward(self, x):
        return F.layer_norm(x, x.shape[-1:], self.scale, self.shift)


def with_renamed_norm(dtype, reduce):
    def plan(model, mesh):
        for each in model.parameters():
            each.register_hook(lambda gradient: summed(gradient) / 2)
        model.norm = Renamed(model.norm, reduce)

    check_model(Lm().to(dtype), plan, **two_steps(), **DP)


@right(words=PROBED)
def renamed_replicas(dtype):
    with_renamed_norm(dtype, True)


@fault("gradient", "norm.weight", "the terms' mean over the ranks that hold it is the reference")
def renamed_replicas_are_never_averaged(dtype):
    with_renamed_norm(dtype, False)


def in_another_form(model, mesh):
    """It trains the logarithm of a weight, which no map of elements can undo."""
    tensor_parallel(model, mesh)
    del model.norm.weight
    model.norm.log_weight = nn.Parameter(torch.zeros_like(model.norm.bias))
    model.norm.register_forward_pre_hook(lambda norm, _: setattr(norm, "weight", norm.log_weight.exp()))


@fault("gradient", "norm.weight", "could not be compared")
def weight_that_cannot_be_found(dtype):
    check_model(Lm().to(dtype), in_another_form, batch(), layouts={"norm.log_weight": None})


@fault("gradient", "norm.log_weight", "it holds no weight of the plain model")
def weight_that_the_plain_model_lacks(dtype):
    check_model(Lm().to(dtype), in_another_form, batch(), layouts={"norm.weight": None})


@right(words="layouts leaves it out")
def weight_that_is_left_out(dtype):
    check_model(Lm().to(dtype), in_another_form, batch(), layouts={"norm.*weight": None})


@fault("gradient", "embed.weight", "the plain model keeps it frozen")
def frozen_weight_is_trained(dtype):
    model = Lm().to(dtype)
    model.embed.requires_grad_(False)
    check_model(model, lambda model, mesh: model.requires_grad_(), batch())


@right()
def forward_alone(dtype):
    check_model(Lm().to(dtype).requires_grad_(False), tensor_parallel, batch())
