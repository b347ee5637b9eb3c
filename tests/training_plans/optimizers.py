"""The optimizer's settings and state, its scheduler and hooks, and what `before_step` returns."""

import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.tensor import DTensor
from torch.optim.lr_scheduler import MultiStepLR, StepLR

from autotest import check_model
from training_plans.accumulation import ddp, whole_step
from training_plans.nets import DP, Lm, adam, batch, fsdp, tensor_parallel, two_steps
from training_plans.registry import fault, mistake, right
from training_plans.weights import flattened


def by_side(dtype, plain, parallel, plan=fsdp, model=None, **options):
    """Each of the two functions gets its side's model, which is told by the parameters alone."""
    model, made = (model or Lm(1)).to(dtype), []

    def parallelize(model, mesh):
        made[:] = [plan(model, mesh) or model]
        return made[0]

    def optimizer(parameters):
        first = next(parameters)
        [(make, own)] = [
            side for side in ((plain, model), (parallel, made[0])) if first is next(side[1].parameters())
        ]
        return make(own)

    check_model(model, parallelize, **{"inputs": batch(), "optimizer": optimizer} | DP | options)


def adamw(**settings):
    return lambda model: torch.optim.AdamW(model.parameters(), **settings)


@fault("optimizer", "embed.weight", "betas: expected [0.9, 0.999], actual [0.9, 0.95]")
def other_betas(dtype):
    by_side(dtype, adamw(), adamw(betas=(0.9, 0.95)))


@fault("optimizer", "embed.weight", "betas")
def other_betas_for_flat_parameters(dtype):
    by_side(dtype, adamw(), adamw(betas=(0.9, 0.95)), flattened())


@fault("value", "embed.weight|blocks.0.norm1.bias", "step counter: expected 1.0, actual 2.0")
def saving_advances_the_step_counter(dtype):
    def saved_first(model):
        get_state_dict(model, made := adamw()(model))
        for state in made.state.values():  # as torch does up to 2.13 at least
            state["step"].fill_(1)
        return made

    by_side(dtype, adamw(), saved_first)


def with_moments_of_a_frozen_weight(model):
    made, weight = adamw()(model), model.head.weight
    moments = {name: torch.full_like(weight, 0.5) for name in ("exp_avg", "exp_avg_sq")}
    made.state[weight] = {"step": torch.tensor(7.0), **moments}
    return made


def frozen_head():
    (model := Lm(1)).head.requires_grad_(False)
    return model


@right()
def moments_of_a_frozen_weight(dtype):
    by_side(dtype, with_moments_of_a_frozen_weight, with_moments_of_a_frozen_weight, model=frozen_head())


@fault("optimizer", "head.weight", "step counter")
def moments_of_a_frozen_weight_are_lost(dtype):
    by_side(dtype, with_moments_of_a_frozen_weight, adamw(), model=frozen_head())


@fault("optimizer", "norm.bias", "state exp_avg_sq")
def state_is_spoilt_after_the_update(dtype):
    def spoiling(model):
        made = adamw()(model)
        made.register_step_post_hook(
            lambda *_: made.state[model.norm.bias]["exp_avg_sq"].mul_(2) is None or None
        )
        return made

    by_side(dtype, adamw(), spoiling)


def taking(share):
    """It takes this share of the last weight's update, which is of the size of one rounding in bfloat16."""

    def make(model):
        made, weight = adamw()(model), model.module.head.weight
        before = weight.detach().clone()
        made.register_step_post_hook(lambda *_: weight.data.lerp_(before, 1 - share) is None or None)
        return made

    return make


@fault("value", "head.weight", "it has moved by")
def small_update_is_skipped(dtype):
    by_side(torch.bfloat16, adamw(), taking(0), ddp)


def decaying(decays):
    def make(model):
        groups = [
            [weight for name, weight in model.named_parameters() if decays(name) == flag]
            for flag in (True, False)
        ]
        return torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], 1e-2)

    return make


def is_matrix(name):
    return name.endswith("weight") and "norm" not in name


@right()
def decay_by_name(dtype):
    by_side(dtype, decaying(is_matrix), decaying(is_matrix), ddp, steps=2)


@fault("optimizer|value", "embed.weight", "weight_decay: expected 0.01, actual 0")
def wrapper_changes_the_names(dtype):
    at_the_top = decaying(lambda name: name.startswith("embed"))
    by_side(dtype, at_the_top, at_the_top, ddp)


@right()
def decay_by_a_note_on_the_parameter(dtype):
    def optimizer(parameters):
        return torch.optim.SGD([{"params": [p], "weight_decay": p.decay} for p in parameters], 0.1)

    model = Lm(1).to(dtype)
    for name, weight in model.named_parameters():
        weight.decay = 0.5 if is_matrix(name) else 0.0
    check_model(model, ddp, batch(), optimizer=optimizer, **DP)


@fault("optimizer|value", "norm.weight", "only the plain side's optimizer holds this weight")
def weight_in_no_optimizer(dtype):
    by_side(
        dtype, adamw(lr=1e-2), lambda model: adam(p for p in model.parameters() if p is not model.norm.weight)
    )


def with_a_hook(rate):
    def make(model):
        made = adamw()(model)
        made.register_step_pre_hook(lambda *_: model.balance.add_(rate) is None or None)
        return made

    return make


def balanced():
    (model := Lm(1)).register_buffer("balance", torch.zeros(4))
    return model


@right()
def hook_updates_a_buffer(dtype):
    by_side(dtype, with_a_hook(0.25), with_a_hook(0.25), model=balanced(), steps=2)


@fault("value", "balance", "after the optimizer's step, the buffer balance")
def hook_updates_a_buffer_twice_as_much(dtype):
    by_side(dtype, with_a_hook(0.25), with_a_hook(0.5), model=balanced())


def scheduled(kind, *arguments):
    return lambda model: (made := adamw(lr=1e-2)(model), kind(made, *arguments))


@right()
def with_a_scheduler(dtype):
    by_side(dtype, scheduled(StepLR, 1), scheduled(StepLR, 1), steps=3)


@fault("optimizer", "embed.weight", "lr for the next step")
def schedule_runs_ahead(dtype):
    by_side(dtype, scheduled(StepLR, 2), scheduled(StepLR, 1))


@fault("optimizer", "scheduler", "milestones")
def schedule_parts_later(dtype):
    by_side(dtype, scheduled(MultiStepLR, [100]), scheduled(MultiStepLR, [50]))


def sharded_state(**settings):
    from torch.distributed.optim import ZeroRedundancyOptimizer  # slow to import, and full of warnings

    return lambda model: ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, **settings)


@right(words="on rank 1")
def state_on_one_rank_only(dtype):
    by_side(dtype, adamw(), sharded_state(), ddp, steps=2)


@fault("optimizer", "embed.weight", "betas")
def other_betas_for_state_on_one_rank_only(dtype):
    by_side(dtype, adamw(), sharded_state(betas=(0.5, 0.999)), ddp)


class WithMasters:
    def __init__(self, model, **settings):
        self.pairs = [(weight, weight.detach().float().clone()) for weight in model.parameters()]
        self.inner = torch.optim.AdamW([master for _, master in self.pairs], **settings)

    def step(self):
        for weight, master in self.pairs:
            master.grad = weight.grad.float()
        self.inner.step()
        for weight, master in self.pairs:
            weight.data.copy_(master)


@right()
def master_weights_in_the_optimizer(dtype):
    by_side(dtype, adamw(), WithMasters, ddp)
    by_side(torch.bfloat16, adamw(lr=2e-4), lambda model: WithMasters(model, lr=2e-4), ddp, steps=4)


@fault("optimizer", "embed.weight", "betas")
def other_betas_for_master_weights(dtype):
    by_side(dtype, adamw(), lambda model: WithMasters(model, betas=(0.5, 0.999)), ddp)


def norm(replicas_count=1):
    def total(model):
        squares = [
            weight.grad.full_tensor().float().square().sum()
            if isinstance(weight, DTensor)
            else weight.grad.float().square().sum()
            * (replicas_count if isinstance(model.blocks["0"].mlp.up.weight, DTensor) else 1)
            for weight in model.parameters()
        ]
        return {"norm": sum(squares).sqrt().item()}

    return total


@right()
def norm_of_the_gradients(dtype):
    check_model(Lm().to(dtype), tensor_parallel, batch(), before_step=norm())


@right()
def norm_from_clipping(dtype):
    clip = lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # noqa: E731
    check_model(Lm().to(dtype), fsdp, before_step=clip, **two_steps(), **DP)


@fault("value", "before_step", "the result['norm'] of before_step")
def norm_counts_replicas_twice(dtype):
    check_model(Lm().to(dtype), tensor_parallel, batch(), before_step=norm(2))


@fault("value", "before_step", "an all-reduce is missing")
def squared_norm_of_the_own_shards(dtype):
    def local(model):
        gradients = [weight.grad for weight in model.parameters()]
        return sum(
            (own.to_local() if isinstance(own, DTensor) else own).float().square().sum() for own in gradients
        )

    check_model(Lm().to(dtype), fsdp, batch(), before_step=local, **DP)


@fault("gradient", "norm.bias", "times the reference, the size of axis tp")
def norm_is_wrong_because_a_gradient_is(dtype):
    def plan(model, mesh):
        tensor_parallel(model, mesh)
        model.norm.bias.register_hook(lambda gradient: gradient * 2)

    check_model(Lm().to(dtype), plan, batch(), before_step=norm())


def thawing(dtype, plan):
    def step(model, given):
        return whole_step(model.requires_grad_(), given)

    check_model(frozen_head().to(dtype), plan, step=step, **two_steps())


@right()
def step_thaws_a_layer(dtype):
    thawing(dtype, tensor_parallel)


@fault("gradient", "head.weight", "times the reference, the size of axis tp")
def thawed_layer_gets_too_much(dtype):
    def plan(model, mesh):
        tensor_parallel(model, mesh)
        model.head.weight.requires_grad_().register_hook(lambda gradient: gradient * 2)

    thawing(dtype, plan)


@mistake("must return an optimizer, or the pair (optimizer, scheduler), got None")
def optimizer_that_returns_nothing(dtype):
    check_model(Lm(), fsdp, batch(), optimizer=lambda parameters: None)
