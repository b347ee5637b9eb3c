"""Expert parallelism: dispatch through padded buffers, routing on replicated tokens, and the update."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from training_plans.experts import exchanged, travel
from training_plans.nets import DP, WIDTH, both_ways, summed

from autotest import check_model
from planted_plans.realistic.expert import EXPERTS, OWN, Experts, TravellingExperts
from planted_plans.switches import (
    averaged,
    become,
    clip,
    entering,
    is_plain,
    largest,
    leaving,
    squared_norm,
    with_bugs,
)

ROUTED_SCALE = 1.5


class Moe(nn.Module):
    """It drops no token, and counts each expert's load."""

    def __init__(self):
        super().__init__()
        self.stem, self.gate, self.experts = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, EXPERTS), Experts()
        self.register_buffer("load", torch.zeros(EXPERTS, dtype=torch.int64))

    def routed(self, rows, chosen):
        self.load += chosen.bincount(minlength=EXPERTS)
        return self.experts(rows, chosen, rows.new_ones(len(rows)))

    def combined(self, rows, chosen):
        return rows.sum(1)

    def forward(self, x):
        weights, chosen = self.gate(x := self.stem(x)).softmax(-1).topk(2)
        rows = self.routed(x.repeat_interleave(2, 0), chosen.flatten()).unflatten(0, (-1, 2))
        return x + self.combined(rows * weights[..., None], chosen)


class PaddedMoe(Moe):
    earlier = None

    def routed(self, rows, chosen):
        if self.earlier is not None and self.bug == "dispatch_is_cached_by_shape":
            chosen = self.earlier
        self.earlier = chosen
        places = F.one_hot(chosen, EXPERTS).cumsum(0).gather(1, chosen[:, None])[:, 0] - 1
        room = int(largest(places.max())) + 1
        sizes, slots = [OWN * room] * 2, chosen * room + places
        outgoing = rows.new_zeros(EXPERTS * room, WIDTH).index_put((slots,), rows)
        if self.bug == "backward_of_the_dispatch_stays_on_its_rank":
            arrived = both_ways(outgoing, lambda own: exchanged(own, sizes, sizes))
        else:
            arrived = travel(outgoing, sizes, sizes)
        counts = chosen.bincount(minlength=EXPERTS)
        self.load += summed(counts.fill_(room) if self.bug == "padding_counts_as_load" else counts)
        own = torch.arange(OWN).repeat_interleave(room).repeat(2)
        if self.bug == "arrivals_are_taken_as_sorted_by_expert":
            own = own.sort().values
        results = travel(self.experts(arrived, own, rows.new_ones(len(own))), sizes, sizes)[slots]
        if self.bug == "default_capacity_drops_tokens":
            return results * (places < 1.25 * len(rows) / EXPERTS)[:, None]
        return results

    def combined(self, rows, chosen):
        if self.bug == "second_choice_on_a_rank_overwrites_the_first":
            return torch.where(chosen[:, :1] // OWN == chosen[:, 1:] // OWN, rows[:, 1], rows.sum(1))
        return rows.sum(1)


def leaning_tokens(dtype):
    """Each rank's tokens lean to other experts."""
    return ((2 * torch.randn(2, 1, WIDTH) + torch.randn(2, 12, WIDTH)).flatten(0, 1).to(dtype),)


def spread_experts(model, divisor=2):
    model.experts.keep_own()
    for weight in (*model.stem.parameters(), *model.gate.parameters()):
        weight.register_hook(averaged)
    for weight in model.experts.parameters():
        weight.register_hook(lambda gradient: gradient / divisor)


@with_bugs(
    "expert",
    dispatch_is_cached_by_shape="Moe experts",
    backward_of_the_dispatch_stays_on_its_rank="Moe stem stem.weight stem.bias",
    padding_counts_as_load="load",
    arrivals_are_taken_as_sorted_by_expert="Moe experts",
    default_capacity_drops_tokens="Moe experts",
    second_choice_on_a_rank_overwrites_the_first="Moe",
)
def padded_dispatch(dtype, bug):
    def plan(model, mesh):
        spread_experts(model)
        become(model, PaddedMoe, bug)

    check_model(Moe().to(dtype), plan, batches=[leaning_tokens(dtype), leaning_tokens(dtype)], **DP)


class CorrectedMoe(nn.Module):
    """Its last choice is an expert that returns its input. A correction of zeros moves only the choices."""

    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(WIDTH, EXPERTS + 1), Experts()
        self.register_buffer("correction", torch.zeros(EXPERTS + 1))

    def forward(self, x):
        scores = self.gate(x).sigmoid()
        chosen = (scores + self.correction).topk(2).indices
        weights, is_free = scores.gather(1, chosen), chosen == EXPERTS
        rows = self.experts(
            x.repeat_interleave(2, 0), chosen.flatten() % EXPERTS, (weights * ~is_free).flatten()
        )
        return ROUTED_SCALE * (rows.unflatten(0, (-1, 2)).sum(1) + x * (weights * is_free).sum(1, True))


class SplitCorrectedMoe(CorrectedMoe):
    def forward(self, x):
        scores = self.gate(x).sigmoid()
        corrected = scores + self.correction
        chosen = (scores if self.bug == "zero_correction_is_left_out" else corrected).topk(2).indices
        weights = (corrected if self.bug == "zero_correction_enters_the_weights" else scores).gather(
            1, chosen
        )
        free = x * (weights * (chosen == EXPERTS)).sum(1, True)
        is_own = chosen // OWN == dist.get_rank()
        if self.bug == "free_choice_is_clamped_to_the_last_expert":
            is_own = chosen.clamp(max=EXPERTS - 1) // OWN == dist.get_rank()
        shares = (entering(weights) * is_own).flatten()
        rows, own = x.repeat_interleave(2, 0), chosen.clamp(max=EXPERTS - 1).flatten() % OWN
        if self.bug == "weights_are_applied_before_the_experts":
            rows, shares = rows * shares[:, None], is_own.flatten().to(x.dtype)
        routed = self.experts(rows, own, shares).unflatten(0, (-1, 2)).sum(1)
        if self.bug == "every_rank_adds_the_free_expert":
            return ROUTED_SCALE * leaving(routed + free)
        if self.bug == "scale_is_fused_into_the_real_experts":
            return leaving(ROUTED_SCALE * routed) + free
        return ROUTED_SCALE * (leaving(routed) + free)


@with_bugs(
    "expert",
    zero_correction_is_left_out="CorrectedMoe experts",
    zero_correction_enters_the_weights="CorrectedMoe experts",
    free_choice_is_clamped_to_the_last_expert="CorrectedMoe experts",
    weights_are_applied_before_the_experts="CorrectedMoe experts",
    every_rank_adds_the_free_expert="CorrectedMoe",
    scale_is_fused_into_the_real_experts="CorrectedMoe",
)
def corrected_routing(dtype, bug):
    def plan(model, mesh):
        model.experts.keep_own()
        become(model, SplitCorrectedMoe, bug)

    check_model(CorrectedMoe().to(dtype), plan, (torch.randn(24, WIDTH, dtype=dtype),))


EXPERT_WEIGHTS = "experts.up experts.down experts.bias"


@with_bugs(
    "expert",
    experts_keep_the_sum_over_the_ranks=f"experts {EXPERT_WEIGHTS}",
    squares_of_the_experts_are_averaged="before_step",
    norms_of_the_two_kinds_are_added="before_step",
    only_dense_gradients_are_clipped=f"before_step {EXPERT_WEIGHTS}",
    stacked_zero_biases_decay_like_matrices="experts.bias",
    group_of_the_experts_has_no_warm_up=f"scheduler {EXPERT_WEIGHTS}",
)
def update_of_the_experts(dtype, bug):
    model = Moe().to(dtype)

    def plan(copy, mesh):
        spread_experts(copy, 1 if bug == "experts_keep_the_sum_over_the_ranks" else 2)
        become(copy.experts, TravellingExperts, bug)

    def before_step(side):
        gradients = [weight.grad for weight in side.parameters()]
        dense, sparse = squared_norm(gradients[:4]), squared_norm(gradients[4:])
        own_bug = bug if isinstance(side.experts, TravellingExperts) else None
        if isinstance(side.experts, TravellingExperts):
            sparse = averaged(sparse) if bug == "squares_of_the_experts_are_averaged" else summed(sparse)
        norm = (
            dense.sqrt() + sparse.sqrt()
            if own_bug == "norms_of_the_two_kinds_are_added"
            else (dense + sparse).sqrt()
        )
        clip(gradients[:4] if own_bug == "only_dense_gradients_are_clipped" else gradients, norm, 0.5)

    def optimizer(parameters):
        *dense, up, down, bias = weights = list(parameters)
        own_bug = None if is_plain(model, weights) else bug
        decay = 0.5 if own_bug == "stacked_zero_biases_decay_like_matrices" else 0.0
        groups = [{"params": dense}, {"params": [up, down]}, {"params": [bias], "weight_decay": decay}]
        made = torch.optim.AdamW(groups, 0.1, weight_decay=0.5)
        starts = [1, 4, 4] if own_bug == "group_of_the_experts_has_no_warm_up" else [1, 1, 1]
        factors = [lambda step, start=start: min(1, (start + step) / 4) for start in starts]
        return made, torch.optim.lr_scheduler.LambdaLR(made, factors)

    options = {
        "before_step": before_step,
        "optimizer": optimizer,
        "loss": lambda y: y.float().square().mean(),
    }
    check_model(model, plan, batches=[leaning_tokens(dtype), leaning_tokens(dtype)], **options, **DP)
