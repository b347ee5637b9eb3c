"""Expert parallelism: tokens that travel to their experts, and experts of limited capacity that stay put."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from training_plans.experts import exchanged, travel
from training_plans.nets import DP, WIDTH, Mlp, summed

from autotest import check_model
from planted_plans.switches import averaged, become, entering, leaving, shard, with_bugs

EXPERTS, OWN, BALANCE = 4, 2, 0.1


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = (nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 4) for _ in range(2))
        self.bias = nn.Parameter(torch.zeros(EXPERTS, WIDTH))

    def forward(self, rows, experts, weights):
        hidden = F.silu(rows[:, None] @ self.up[experts])
        return ((hidden @ self.down[experts])[:, 0] + self.bias[experts]) * weights[:, None]

    def keep_own(self):
        for name in ("up", "down", "bias"):
            shard(self, name, 0)


class TravellingExperts(Experts):
    def forward(self, rows, experts, weights):
        order = (ranks := experts // OWN).argsort(stable=True)
        sent = ranks.bincount(minlength=2).tolist()
        received = exchanged(torch.tensor(sent), [1, 1], [1, 1]).tolist()
        own = exchanged(experts[order], sent, received) % OWN
        rows = travel(rows[order], sent, received)
        weights = weights if self.bug == "weights_are_sent_unsorted" else weights[order]
        if self.bug == "weights_travel_outside_autograd":
            weights = exchanged(weights.detach(), sent, received)
        else:
            weights = travel(weights, sent, received)
        results = super().forward(rows, own, weights)
        if self.bug == "zero_bias_is_not_weighted":
            results = results + self.bias[own] * (1 - weights[:, None])
        return travel(results, received, sent)[order.argsort()]


class BalancedMoe(nn.Module):
    """It has a balancing loss, and a bias that it moves against the experts' load."""

    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(WIDTH, EXPERTS, bias=False), Experts()
        self.register_buffer("nudge", torch.zeros(EXPERTS))

    def over_the_batch(self, load, unless):
        return load

    def forward(self, x):
        scores = self.gate(x).softmax(-1)
        chosen = (scores + self.nudge).topk(2).indices
        rows = self.experts(x.repeat_interleave(2, 0), chosen.flatten(), scores.gather(1, chosen).flatten())
        load = chosen.flatten().bincount(minlength=EXPERTS) / chosen.numel()
        self.nudge += 0.01 * (1 / EXPERTS - self.over_the_batch(load, "nudge_follows_the_own_load"))
        balance = self.over_the_batch(load, "balancing_loss_of_the_own_load") @ scores.float().mean(0)
        output = x + rows.unflatten(0, (-1, 2)).sum(1)
        return {"loss": output.float().square().mean() + BALANCE * EXPERTS * balance}


class SplitBalancedMoe(BalancedMoe):
    def over_the_batch(self, load, unless):
        return load if self.bug == unless else averaged(load)


@with_bugs(
    "expert",
    weights_are_sent_unsorted="experts",
    weights_travel_outside_autograd="experts gate gate.weight",
    zero_bias_is_not_weighted="experts experts.bias",
    nudge_follows_the_own_load="nudge",
    balancing_loss_of_the_own_load="BalancedMoe loss gate gate.weight",
    biases_of_different_experts_are_averaged="experts.bias",
)
def travelling_tokens(dtype, bug):
    def plan(model, mesh):
        model.experts.keep_own()
        become(model.experts, TravellingExperts, bug)
        become(model, SplitBalancedMoe, bug)
        model.gate.weight.register_hook(averaged)
        for weight in model.experts.parameters():
            weight.register_hook(lambda gradient: gradient / 2)
        if bug == "biases_of_different_experts_are_averaged":
            model.experts.bias.register_hook(averaged)

    topics = torch.randn(2, 1, WIDTH)  # each rank's tokens lean to other experts
    x = (topics + torch.randn(2, 12, WIDTH)).flatten(0, 1)
    check_model(BalancedMoe().to(dtype), plan, (x.to(dtype),), **DP)


def within_capacity(chosen, capacity):
    """Which choices find room, if they are served row by row."""
    places = F.one_hot(chosen.flatten(), EXPERTS).cumsum(0).gather(1, chosen.reshape(-1, 1))
    return places.view(chosen.shape) <= capacity


class CappedMoe(nn.Module):
    """First choices are served first. The last layer of its shared expert starts at zero."""

    def __init__(self):
        super().__init__()
        self.gate, self.experts, self.shared = nn.Linear(WIDTH, EXPERTS, bias=False), Experts(), Mlp()
        for weight in self.shared.down.parameters():
            nn.init.zeros_(weight)
        self.dropped = 0

    def forward(self, x):
        scores, chosen = self.gate(x).sigmoid().topk(2)
        is_kept = within_capacity(chosen.T, 3 * len(x) // (2 * EXPERTS)).T
        self.dropped = int((~is_kept).sum())
        weights = scores / scores.sum(-1, keepdim=True) * is_kept
        rows = self.experts(x.repeat_interleave(2, 0), chosen.flatten(), weights.flatten())
        return rows.unflatten(0, (-1, 2)).sum(1) + self.shared(x)


class SplitCappedMoe(CappedMoe):
    def forward(self, x):
        scores, chosen = self.gate(x).sigmoid().topk(2)
        scores, is_own = entering(scores), chosen // OWN == dist.get_rank()
        capacity = 3 * len(x) // (2 * (OWN if self.bug == "capacity_for_the_local_expert_count" else EXPERTS))
        if self.bug == "choices_are_served_token_by_token":
            is_kept = within_capacity(chosen, capacity)
        else:
            is_kept = within_capacity(chosen.T, capacity).T
        dropped = (~is_kept & is_own).sum()
        self.dropped = int(dropped if self.bug == "drops_of_the_own_experts" else summed(dropped))
        counted = scores * is_own if self.bug == "weights_are_normalised_over_own_experts" else scores
        weights = scores / counted.sum(-1, keepdim=True).clamp(min=1e-3) * (is_kept & is_own)
        entered = entering(x)
        rows = self.experts(entered.repeat_interleave(2, 0), chosen.flatten() % OWN, weights.flatten())
        routed = rows.unflatten(0, (-1, 2)).sum(1)
        shared = self.shared(entered if self.bug == "shared_experts_input_gradient_is_summed" else x)
        if self.bug == "shared_expert_is_inside_the_sum":
            return leaving(routed + shared)
        return leaving(routed) + shared


@with_bugs(
    "expert",
    capacity_for_the_local_expert_count="1 1.experts",
    choices_are_served_token_by_token="1 1.experts",
    drops_of_the_own_experts="1.dropped",
    weights_are_normalised_over_own_experts="1 1.experts",
    shared_experts_input_gradient_is_summed="1 0.weight 0.bias",
    shared_expert_is_inside_the_sum="1",
)
def capped_experts(dtype, bug):
    def plan(model, mesh):
        model[1].experts.keep_own()
        become(model[1], SplitCappedMoe, bug)

    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), CappedMoe())
    check_model(model.to(dtype), plan, (torch.randn(24, WIDTH, dtype=dtype),))
