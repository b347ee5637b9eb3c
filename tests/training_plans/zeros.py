"""Faults behind constant weights, unused rows, a loss that shows nothing, and clipping."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from autotest import check_model
from training_plans.accumulation import ddp, whole_step
from training_plans.nets import DP, WIDTH, Lm, Mlp, batch, both_ways, fsdp, own_part, split_by_hand, summed
from training_plans.registry import fault, mistake, right

MOVED = "it shows with the constant weights moved"


class Adapted(nn.Module):
    """A frozen layer with a branch beside it that starts at zero."""

    def __init__(self):
        super().__init__()
        self.base, self.branch = nn.Linear(WIDTH, WIDTH).requires_grad_(False), Mlp()
        for weight in (*self.branch.down.parameters(), self.branch.up.bias):
            nn.init.zeros_(weight)

    def forward(self, x):
        return self.base(x) + self.branch(x)


def adapted(dtype, plan, **options):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), Adapted()).to(dtype)
    check_model(model, lambda model, mesh: plan(model[1]), torch.randn(8, WIDTH, dtype=dtype), **options)


@right()
def branch_that_starts_at_zero(dtype):
    adapted(dtype, lambda layer: split_by_hand(layer.branch))


@fault("gradient", "1.branch.up", MOVED)
def zero_branch_hands_back_a_term(dtype):
    adapted(dtype, lambda layer: split_by_hand(layer.branch, going_back=torch.clone))


@fault("value", "1.branch.up", MOVED)
def zero_bias_is_cut_at_the_wrong_place(dtype):
    def plan(layer):
        first = layer.branch.up.bias.detach().chunk(2)[0].clone()
        split_by_hand(layer.branch)
        layer.branch.up.bias = nn.Parameter(first)

    adapted(dtype, plan)


@right()
def plan_makes_its_own_zero_bias(dtype):
    def plan(layer):
        split_by_hand(layer.branch)
        nn.init.zeros_(layer.branch.up.bias)

    adapted(dtype, plan)


@fault("gradient", "1.branch.up", MOVED)
def term_beside_a_bias_that_the_plan_makes(dtype):
    def plan(layer):
        split_by_hand(layer.branch, going_back=torch.clone)
        nn.init.zeros_(layer.branch.up.bias)

    adapted(dtype, plan)


@fault("value", "1", MOVED)
def running_mean_of_zeros_is_ignored(dtype):
    def plan(model, mesh):
        split_by_hand(model[0])
        model[1].forward = lambda x: F.batch_norm(x, x.new_zeros(WIDTH), model[1].running_var)

    model = nn.Sequential(Mlp(), nn.BatchNorm1d(WIDTH, affine=False)).to(dtype).eval()
    check_model(model, plan, torch.randn(8, WIDTH, dtype=dtype))


def constant_input(dtype, change):
    def plan(model, mesh):
        split_by_hand(model)
        model.up.register_forward_pre_hook(lambda _, args: change(args[0]))

    check_model(Mlp().to(dtype), plan, torch.ones(4, WIDTH, dtype=dtype))


@right()
def input_of_ones(dtype):
    constant_input(dtype, torch.clone)


@fault("value", "up|down", "random numbers in place of the constant input")
def input_of_ones_is_reversed(dtype):
    constant_input(dtype, lambda x: x.flip(-1))


class RowsOverRanks(nn.Module):
    def __init__(self, table, is_padding_local):
        super().__init__()
        self.weight = nn.Parameter(own_part(table.weight.detach(), 0))
        self.start = dist.get_rank() * len(self.weight)
        self.padding = table.padding_idx if not self.start or not is_padding_local else None

    def forward(self, ids):
        own = ids - self.start
        is_here = (own >= 0) & (own < len(self.weight))
        return both_ways(F.embedding(own * is_here, self.weight, self.padding) * is_here[..., None], summed)


def large_vocabulary(dtype, is_padding_local):
    def plan(model, mesh):
        model[0] = RowsOverRanks(model[0], is_padding_local)

    model = nn.Sequential(nn.Embedding(1000, WIDTH, padding_idx=3), Mlp()).to(dtype)
    check_model(model, plan, torch.randint(100, 400, (4, 8)))


@right()
def padding_row_in_a_split_table(dtype):
    large_vocabulary(dtype, True)


@fault("gradient", "0.weight", "token ids that the batches do not have")
def each_shard_has_a_padding_row(dtype):
    large_vocabulary(dtype, False)


def behind(loss, going_back=summed, dtype=torch.float32):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), Mlp()).to(dtype)
    x = torch.randn(4, WIDTH, dtype=dtype)
    check_model(model, lambda model, mesh: split_by_hand(model[1], going_back=going_back), x, loss=loss)


def over_no_token(output):
    return F.cross_entropy(output, torch.full([4], -100))


@fault("gradient", "1.up", "since the given one hides the gradients")
def term_behind_a_loss_over_no_token(dtype):
    behind(over_no_token, torch.clone, dtype)


@fault("gradient", "1.up", "since the given one hides the gradients")
def term_behind_a_loss_times_zero(dtype):
    behind(lambda output: output.sum() * 0, torch.clone, dtype)


@mistake("the plain model's loss is not finite")
def loss_over_no_token(dtype):
    behind(over_no_token)


@mistake("all gradients of the plain model are zero")
def loss_times_zero(dtype):
    behind(lambda output: output.sum() * 0)


@mistake("gradient of 1.down.weight is not finite")
def root_of_zero_in_the_loss(dtype):
    behind(lambda output: (output - output.detach()).abs().sqrt().sum() + output.sum())


@mistake("no output of the plain model is finite")
def inputs_that_are_not_numbers(dtype):
    check_model(
        Mlp().requires_grad_(False),
        lambda model, mesh: split_by_hand(model),
        torch.full([4, WIDTH], torch.nan),
    )


def clipped(dtype, divisor):
    def sync_and_clip(model):
        for parameter in model.parameters() if hasattr(model, "is_parallel") else ():
            parameter.grad = summed(parameter.grad) / divisor
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)

    check_model(
        Lm().to(dtype),
        lambda model, mesh: setattr(model, "is_parallel", True),
        batch(),
        loss=lambda output: output["loss"] * 1024,  # far above the epsilon in the clipping
        before_step=sync_and_clip,
        **DP,
    )


@right()
def mean_and_then_clipping(dtype):
    clipped(dtype, 2)


@fault("gradient", "head.weight", "so that no clipping acts")
def clipping_hides_a_sum_for_a_mean(dtype):
    clipped(dtype, 1)


@right()
def tokens_that_the_model_refuses(dtype):
    def refuse(_, args):
        assert args[0].max() < 8

    (model := Lm().to(dtype)).embed.register_forward_pre_hook(refuse)
    check_model(model, fsdp, torch.randint(8, (4, 8)), **DP)


@right()
def mask_of_padding_under_ddp(dtype):
    """The added ids include the one that the loss ignores, which must not leave the ranks unequal counts."""

    def step(model, ids):
        F.cross_entropy(model(ids).flatten(0, 1), ids.flatten(), ignore_index=0).backward()

    check_model(Lm().to(dtype), ddp, torch.randint(1, 8, (4, 8)), step=step, **DP)


def with_own_data(dtype, factor):
    """The parallel step does not read its batch, so it would not get the added ids."""
    ids, labels = torch.randint(8, (2, 4, 8))

    def plan(model, mesh):
        split_by_hand(model.blocks["0"].mlp)
        model.norm.bias.register_hook(lambda gradient: gradient * factor)

    def parallel_step(model, _):
        return whole_step(model, (ids, labels))

    check_model(Lm(1).to(dtype), plan, (ids, labels), step=whole_step, parallel_step=parallel_step)


@right()
def step_with_its_own_data(dtype):
    with_own_data(dtype, 1)


@fault("gradient", "norm.bias")
def wrong_gradient_in_a_step_with_its_own_data(dtype):
    with_own_data(dtype, 2)
