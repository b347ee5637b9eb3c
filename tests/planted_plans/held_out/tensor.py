"""Tensor parallelism by hand: a tied vocabulary, decoding with a cache, and an optimizer that takes norms."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from training_plans.nets import HEAD, WIDTH, Mlp, cross_entropy, gathered, own_part, split_by_hand

from autotest import check_model
from planted_plans.switches import (
    averaged,
    become,
    entering,
    is_plain,
    largest,
    leaving,
    shard,
    with_bugs,
)

TOKENS, ROWS, PAD, Z_LOSS = 24, 12, 14, 0.05


class TiedLm(nn.Module):
    """It has a padding token and a z-loss, and returns its three best logits."""

    def __init__(self):
        super().__init__()
        self.embed, self.mix = nn.Embedding(TOKENS, WIDTH, PAD), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, TOKENS, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids, labels):
        logits = self.head(self.mix(self.embed(ids))).float()
        loss = cross_entropy(logits, labels) + Z_LOSS * logits.logsumexp(-1).square().mean()
        return {"loss": loss, "best": logits.detach().topk(3).values}


class SplitTable(nn.Embedding):
    def forward(self, ids):
        is_own = ids // ROWS == dist.get_rank()
        has_padding = dist.get_rank() == PAD // ROWS and self.bug != "shard_forgets_the_padding_row"
        rows = F.embedding(ids % ROWS * is_own, self.weight, PAD % ROWS if has_padding else None)
        if self.bug == "foreign_ids_are_masked_outside_autograd":
            rows.data[~is_own] = 0
            return leaving(rows)
        return leaving(rows * is_own[..., None])


class SplitTiedLm(TiedLm):
    def forward(self, ids, labels):
        logits = self.head(entering(self.mix(self.embed(ids)))).float()
        top = logits.detach().amax(-1)
        top = top if self.bug == "each_shard_subtracts_its_own_maximum" else largest(top)
        log_sum = leaving((logits - top[..., None]).exp().sum(-1)).log() + top
        target = leaving((logits * own_part(F.one_hot(labels, TOKENS), -1)).sum(-1))
        z = log_sum.square()
        if self.bug == "z_loss_of_each_shard":
            z = leaving(logits.logsumexp(-1).square()) / 2
        candidates = logits.detach().topk(2 if self.bug == "shards_offer_too_few_candidates" else 3).values
        return {
            "loss": (log_sum - target + Z_LOSS * z).mean(),
            "best": gathered(candidates, -1).topk(3).values,
        }


@with_bugs(
    "tensor",
    shard_forgets_the_padding_row="embed embed.weight head.weight",
    foreign_ids_are_masked_outside_autograd="embed embed.weight head.weight",
    sharding_unties_the_head="embed.weight head.weight",
    each_shard_subtracts_its_own_maximum="TiedLm loss",
    z_loss_of_each_shard="TiedLm loss",
    shards_offer_too_few_candidates="TiedLm",
)
def tied_vocabulary(dtype, bug):
    def plan(model, mesh):
        shard(model.embed, "weight", 0)
        shard(model.head, "weight", 0)
        if bug != "sharding_unties_the_head":
            model.head.weight = model.embed.weight
        become(model.embed, SplitTable, bug)
        become(model, SplitTiedLm, bug)

    ids, labels = torch.randint(TOKENS, (2, 4, 6))
    ids[0, -2:] = PAD
    check_model(TiedLm().to(dtype), plan, (ids, labels))


class MultiQueryAttention(nn.Module):
    """Four heads share their keys. It norms all queries together, and its sinks start at zero."""

    def __init__(self):
        super().__init__()
        self.q, self.kv = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2 * HEAD)
        self.out, self.sinks = nn.Linear(WIDTH, WIDTH, bias=False), nn.Parameter(torch.zeros(4))

    def attend(self, q, kv, cache, start, sinks, scale):
        length = q.shape[1]
        k, v = torch.cat([cache[:, :start], kv], 1)[:, None].chunk(2, -1)
        cache[:, start : start + length] = kv.detach()
        scores = q.unflatten(-1, (-1, HEAD)).transpose(1, 2) @ k.mT * scale
        scores = scores.masked_fill(torch.ones(length, start + length).triu(start + 1) > 0, -torch.inf)
        scores = torch.cat([scores, sinks[:, None, None].expand(len(q), -1, length, 1)], -1)
        return self.out((scores.softmax(-1)[..., :-1] @ v).transpose(1, 2).flatten(2))

    def forward(self, x, cache, start):
        q = self.q(x)
        q = q * q.square().mean(-1, keepdim=True).rsqrt()
        return self.attend(q, self.kv(x), cache, start, self.sinks, HEAD**-0.5)


class SplitQueries(MultiQueryAttention):
    def forward(self, x, cache, start):
        q, kv = self.q(entering(x)), self.kv(x)
        power = q.square().mean(-1, keepdim=True)
        if self.bug != "queries_are_normed_over_own_heads":
            power = entering(leaving(power)) / 2
        if self.bug == "only_the_keys_sum_their_gradient":
            kv = torch.cat([entering(kv[..., :HEAD]), kv[..., HEAD:]], -1)
        else:
            kv = entering(kv)
        sinks = self.sinks
        if self.bug == "zero_sinks_are_scaled_like_a_row_bias":
            sinks = sinks / 2
        if self.bug == "cache_is_written_to_a_copy":
            cache = cache.clone()
        head = q.shape[-1] // 4 if self.bug == "scale_from_the_local_width" else HEAD
        term = self.attend(q * power.rsqrt(), kv, cache, start, sinks, head**-0.5)
        if x.shape[1] == 1 and self.bug == "path_for_one_token_averages":
            return leaving(term) / 2
        return leaving(term)


@with_bugs(
    "tensor",
    queries_are_normed_over_own_heads="MultiQueryAttention out",
    only_the_keys_sum_their_gradient="kv kv.weight kv.bias",
    zero_sinks_are_scaled_like_a_row_bias="MultiQueryAttention out sinks",
    cache_is_written_to_a_copy="MultiQueryAttention",
    scale_from_the_local_width="MultiQueryAttention out",
    path_for_one_token_averages="MultiQueryAttention out",
)
def cached_decoding(dtype, bug):
    def plan(model, mesh):
        shard(model, "sinks", 0)
        for layer, name, dim in ((model.q, "weight", 0), (model.q, "bias", 0), (model.out, "weight", 1)):
            shard(layer, name, dim)
        become(model, SplitQueries, bug)

    batches = [
        (torch.randn(2, length, WIDTH, dtype=dtype), torch.randn(2, 8, 2 * HEAD, dtype=dtype), start)
        for length, start in ((4, 2), (1, 6))
    ]
    check_model(MultiQueryAttention().to(dtype), plan, batches=batches)


class Lars(torch.optim.Optimizer):
    """It centres each row of a gradient, scales the update to the weight's size, and caps each row's size.

    `dims` has the dimension on which each weight is split, or None.
    """

    def __init__(self, groups, dims, bug):
        super().__init__(groups, {"lr": 0.2})
        self.dims, self.bug = dims, bug

    def whole(self, mean, is_split, unless):
        return averaged(mean) if is_split and self.bug != unless else mean

    @torch.no_grad()
    def step(self):
        for group, dim in zip(self.param_groups, self.dims, strict=True):
            (weight,) = group["params"]
            update = weight.grad
            if weight.ndim == 2:
                update = update - self.whole(update.mean(1, True), dim == 1, "rows_are_centred_in_each_shard")
            powers = torch.stack([weight.square().mean(), update.square().mean()])
            powers = self.whole(powers, dim is not None, "trust_ratio_of_the_own_shard")
            weight -= group["lr"] * (powers[0] / powers[1]).sqrt() * update
            if weight.ndim == 2:
                power = self.whole(weight.square().mean(1, True), dim == 1, "rows_are_capped_in_each_shard")
                weight *= (0.1 * power.rsqrt()).clamp(max=1)


@with_bugs(
    "tensor",
    rows_are_centred_in_each_shard="down.weight",
    trust_ratio_of_the_own_shard="up.weight up.bias down.weight",
    rows_are_capped_in_each_shard="down.weight",
    rate_from_the_local_fan_in="down.weight",
    penalty_counts_the_replica_twice="loss down.bias",
    penalty_is_reduced_with_its_gradient="up.weight up.bias down.weight",
)
def layerwise_optimizer(dtype, bug):
    model = Mlp()
    model.up.weight.data *= torch.linspace(0.5, 2, 32)[:, None]

    def step(side, given):
        *split, replica = (weight.float().square().sum() for weight in side.parameters())
        penalty = sum(split)
        if side.up.weight.shape[0] < 32:
            penalty = leaving(penalty + replica if bug == "penalty_counts_the_replica_twice" else penalty)
            penalty = entering(penalty) if bug == "penalty_is_reduced_with_its_gradient" else penalty
        loss = F.mse_loss(side(given[0]).float(), given[1].float()) + 0.05 * (penalty + replica)
        loss.backward()
        return loss

    def optimizer(parameters):
        parameters = list(parameters)
        dims = [None] * 4 if is_plain(model, parameters) else [0, 0, 1, None]
        groups = [{"params": [weight]} for weight in parameters]
        fan_in = parameters[2].shape[1] if bug == "rate_from_the_local_fan_in" else 32
        groups[2]["lr"] = 0.2 * WIDTH / fan_in
        return Lars(groups, dims, bug)

    inputs = tuple(torch.randn(2, 8, WIDTH, dtype=dtype))
    check_model(
        model.to(dtype), lambda copy, mesh: split_by_hand(copy), inputs, step=step, optimizer=optimizer
    )
