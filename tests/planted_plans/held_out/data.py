"""Data parallelism: a policy's loss, a codebook with losses over the whole batch, and a split optimizer."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from training_plans.nets import DP, WIDTH, both_ways, gathered, own_part, summed

from autotest import check_model
from planted_plans.switches import (
    average_gradients,
    averaged,
    become,
    gathered_for_own_use,
    is_plain,
    largest,
    with_bugs,
)

CODES = 8


def whitened(rewards):
    return (rewards - rewards.mean()) / rewards.std()


class Policy(nn.Module):
    """It adapts the weight of its KL term, tracks the mean reward, and writes each row's priority."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(WIDTH, 4)
        self.register_buffer("beta", torch.tensor(0.5))
        self.register_buffer("baseline", torch.tensor(0.0))
        self.seen = 8

    def terms(self, x, actions, advantages):
        drift = (
            self.head(x).float().log_softmax(-1).gather(1, actions[:, None])[:, 0] - torch.tensor(0.25).log()
        )
        kl = (drift.exp() - 1 - drift).mean()
        return self.beta.item() * kl - (drift.exp() * advantages).mean(), kl.detach(), drift.detach().exp()

    def update(self, kl, mean, rows):
        self.beta *= 1 + kl
        self.seen += rows
        self.baseline += (mean - self.baseline) * rows / self.seen

    def forward(self, x, actions, rewards, priorities):
        advantages = whitened(rewards.float())
        loss, kl, ratios = self.terms(x, actions, advantages)
        self.update(kl, rewards.float().mean(), len(x))
        priorities.copy_(advantages.abs() / advantages.abs().max())
        return {"loss": loss, "largest_ratio": ratios.max().item()}


class SplitPolicy(Policy):
    def forward(self, x, actions, rewards, priorities):
        everyones = gathered(rewards.float(), 0)
        advantages = own_part(whitened(everyones), 0)
        if self.bug == "gathered_advantages_are_dealt_in_turn":
            advantages = whitened(everyones)[dist.get_rank() :: 2]
        if self.bug == "deviations_are_averaged":
            advantages = (rewards.float() - everyones.mean()) / averaged(rewards.float().std())
        loss, kl, ratios = self.terms(x, actions, advantages)
        kl = summed(kl) if self.bug == "controller_gets_the_summed_kl" else averaged(kl)
        self.update(
            kl, everyones.mean(), len(x if self.bug == "baseline_is_weighted_by_own_rows" else everyones)
        )
        top = advantages.abs().max()
        priorities.copy_(
            advantages.abs() / (top if self.bug == "priorities_relative_to_own_rows" else largest(top))
        )
        reduce = averaged if self.bug == "maxima_are_averaged_like_other_metrics" else largest
        return {"loss": loss, "largest_ratio": reduce(ratios.max()).item()}


@with_bugs(
    "data",
    gathered_advantages_are_dealt_in_turn="Policy loss",
    deviations_are_averaged="Policy loss",
    controller_gets_the_summed_kl="beta",
    baseline_is_weighted_by_own_rows="baseline seen",
    priorities_relative_to_own_rows="Policy",
    maxima_are_averaged_like_other_metrics="Policy",
)
def policy_gradient(dtype, bug):
    def plan(model, mesh):
        become(model, SplitPolicy, bug)
        average_gradients(model)

    rewards = (torch.randn(8) / 2 + torch.linspace(0, 3, 8)).to(dtype)
    inputs = torch.randn(8, WIDTH, dtype=dtype), torch.randint(4, (8,)), rewards, torch.ones(8, dtype=dtype)
    check_model(Policy().to(dtype), plan, inputs, **DP)


class Segmenter(nn.Module):
    """It has a Dice loss, hard rows and a penalty on covariance, and keeps a moving mean for each code."""

    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(WIDTH, 4), nn.Linear(4, 6)
        self.register_buffer("codebook", torch.zeros(CODES, 4))

    def dice(self, overlap, total):
        return 1 - 2 * overlap / total

    def hardest(self, errors):
        return errors.topk(len(errors) // 4).values.mean()

    def covariance(self, features):
        return features.T.cov()

    def tally(self, sums, counts):
        return sums, counts, int((counts > 0).sum())

    def forward(self, x, masks, codes):
        features = self.encoder(x)
        guess, masks, features = self.head(features).float().sigmoid(), masks.float(), features.float()
        loss = self.dice((guess * masks).sum(), (guess + masks).sum())
        loss = (
            loss + self.hardest((guess - masks).square().mean(1)) + self.covariance(features).square().sum()
        )
        members = F.one_hot(codes, CODES).float()
        sums, counts, used = self.tally(members.T @ features.detach(), members.sum(0))
        self.codebook.copy_(self.codebook.float().lerp(sums / counts.clamp(min=1)[:, None], 0.2))
        return {"loss": loss, "codes_in_use": used}


class SplitSegmenter(Segmenter):
    def dice(self, overlap, total):
        sums = torch.stack([overlap, total])
        if self.bug != "dice_of_each_rank":
            sums = both_ways(
                sums, summed, torch.clone if self.bug == "dice_is_reduced_outside_autograd" else summed
            )
        return super().dice(*sums)

    def hardest(self, errors):
        return super().hardest(
            errors if self.bug == "each_rank_mines_its_own_rows" else gathered_for_own_use(errors, 0)
        )

    def covariance(self, features):
        if self.bug == "covariances_are_averaged":
            return both_ways(features.T.cov(), averaged, averaged)
        return gathered_for_own_use(features, 0).T.cov()

    def tally(self, sums, counts):
        reduce = averaged if self.bug == "sums_are_averaged_but_counts_are_summed" else summed
        used = (summed(counts) > 0).sum()
        if self.bug == "distinct_codes_are_added_up":
            used = summed((counts > 0).sum())
        return reduce(sums), summed(counts), int(used)


@with_bugs(
    "data",
    dice_of_each_rank="Segmenter loss",
    dice_is_reduced_outside_autograd="Segmenter head head.weight head.bias",
    each_rank_mines_its_own_rows="Segmenter loss",
    covariances_are_averaged="Segmenter loss",
    sums_are_averaged_but_counts_are_summed="codebook",
    distinct_codes_are_added_up="Segmenter",
)
def losses_over_the_batch(dtype, bug):
    def plan(model, mesh):
        become(model, SplitSegmenter, bug)
        average_gradients(model)

    x = torch.randn(2, 1, WIDTH) / 2 + torch.randn(2, 8, WIDTH)
    masks = torch.rand(16, 6) < torch.linspace(0.05, 0.9, 16)[:, None]
    model = Segmenter()
    nn.init.constant_(model.head.bias, -1)
    check_model(model.to(dtype), plan, (x.flatten(0, 1).to(dtype), masks, torch.randint(CODES, (16,))), **DP)


class Branches(nn.Module):
    """No row takes `idle`, and only marked rows take `rare`. It keeps a moving average of a weight."""

    def __init__(self):
        super().__init__()
        self.idle, self.rare, self.stem, self.head = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.register_buffer("average", self.stem.weight.detach().clone())

    def forward(self, x, is_marked):
        x = self.stem(x)
        if is_marked.any():
            x = x + self.rare(x) * is_marked[:, None]
        return self.head(x)


def reduce_gradients(model, bug):
    for weight in model.parameters():
        users = int(summed(torch.tensor(int(weight.grad is not None))))
        if users or bug == "unused_weights_get_zeros_and_decay":
            total = summed(torch.zeros_like(weight) if weight.grad is None else weight.grad)
            weight.grad = total / (users if bug == "mean_over_the_ranks_that_took_the_branch" else 2)


@with_bugs(
    "data",
    reduction_comes_one_micro_batch_early="head.weight head.bias stem.weight stem.bias rare.weight rare.bias",
    mean_over_the_ranks_that_took_the_branch="rare.weight rare.bias",
    unused_weights_get_zeros_and_decay="idle.weight idle.bias",
    decay_by_place_in_the_own_share="rare.weight rare.bias stem.bias head.weight idle.bias",
    last_weight_is_not_broadcast="head.bias",
    average_is_taken_before_the_broadcast="average",
)
def optimizer_in_shares(dtype, bug):
    model, copies = Branches().to(dtype), []

    def step(side, given, share=1.0):
        loss = side(*given).float().square().mean() * share
        loss.backward()
        return loss.detach()

    def parallel_step(side, given):
        side.zero_grad()
        first, second = zip(*(tensor.chunk(2) for tensor in given), strict=True)
        loss = step(side, first, 0.5)
        if bug == "reduction_comes_one_micro_batch_early":
            reduce_gradients(side, bug)
            return loss + step(side, second, 0.5)
        loss = loss + step(side, second, 0.5)
        reduce_gradients(side, bug)
        return loss

    @torch.no_grad()
    def after_step(side):
        weights, before = list(side.parameters()), side.stem.weight.clone()
        if side is not model:
            for at, weight in enumerate(weights[:-1] if bug == "last_weight_is_not_broadcast" else weights):
                dist.broadcast(weight.data, at % 2)
        side.average.lerp_(
            before if bug == "average_is_taken_before_the_broadcast" else side.stem.weight, 0.5
        )

    def optimizer(parameters):
        weights = list(parameters)
        side = model if is_plain(model, weights) else copies[-1]
        own = weights if side is model else weights[dist.get_rank() :: 2]
        deciding = weights if bug == "decay_by_place_in_the_own_share" else own
        groups = [
            {"params": [weight], "weight_decay": 0.5 if other.ndim > 1 else 0.0}
            for weight, other in zip(own, deciding, strict=False)
        ]
        made = torch.optim.AdamW(groups, 0.05)
        made.register_step_post_hook(lambda *_: after_step(side))
        return made

    inputs = torch.randn(8, WIDTH, dtype=dtype), torch.arange(8) % 3 * (torch.arange(8) > 3) > 0
    steps = {"step": step, "parallel_step": parallel_step, "optimizer": optimizer}
    check_model(model, lambda copy, mesh: copies.append(copy), inputs, **steps, **DP)
