"""A split sequence: attention in blocks, a reward model in zigzag order, and a critic over frames."""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from training_plans.meshes import CP
from training_plans.nets import HEAD, VOCABULARY, WIDTH, Attention, gathered, own_part, summed

from autotest import check_model
from planted_plans.switches import (
    average_gradients,
    become,
    gathered_for_own_use,
    leaving,
    with_bugs,
)

LENGTH, PREFIX, IMAGE, DISCOUNT = 12, 8, 0, 0.9


class PrefixAttention(Attention):
    """All tokens see the prefix. Scores grow with the length, and their relative bias starts at zero."""

    def __init__(self):
        super().__init__()
        self.relative = nn.Parameter(torch.zeros(2 * LENGTH))

    def heads(self, x):
        return (layer(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for layer in (self.q, self.k, self.v))

    def scores(self, q, k, distance, is_seen, length):
        scores = q @ k.mT * math.log(length) / 2 + self.relative[distance + LENGTH]
        return scores.masked_fill(~is_seen[:, None], -1e4)

    def forward(self, x, is_real):
        (q, k, v), at = self.heads(x), torch.arange(LENGTH)
        is_seen = ((at <= at[:, None]) | (at < PREFIX)) & is_real[:, None]
        mixed = self.scores(q, k, at[:, None] - at, is_seen, LENGTH).softmax(-1) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


class RingAttention(PrefixAttention):
    def block(self, q, k, v, is_real, source):
        local = torch.arange(LENGTH // 2)
        queries, keys = local[:, None] + dist.get_rank() * len(local), local + source * len(local)
        is_seen = ((keys <= queries) | (keys < PREFIX)) & is_real[:, None]
        if self.bug == "later_block_is_skipped_despite_the_prefix":
            is_seen = is_seen & (source <= dist.get_rank())
        distance = local[:, None] - local if self.bug == "zero_bias_by_local_distance" else queries - keys
        length = len(local) if self.bug == "scores_grow_with_the_local_length" else LENGTH
        scores = self.scores(q, k, distance, is_seen, length)
        merit = (
            scores.amax(-1)
            if self.bug == "blocks_are_merged_by_their_maxima"
            else scores.float().logsumexp(-1)
        )
        return scores.softmax(-1) @ v, merit

    def forward(self, x, is_real):
        q, k, v = self.heads(x)
        keys, values = gathered_for_own_use(torch.stack([k, v])[:, None], 1)
        masks = [is_real] * 2 if self.bug == "padding_mask_does_not_travel" else gathered(is_real[None], 0)
        blocks = [self.block(q, keys[source], values[source], masks[source], source) for source in range(2)]
        results, merits = map(torch.stack, zip(*blocks, strict=True))
        if self.bug == "merge_passes_no_gradient_to_its_weights":
            merits = merits.detach()
        mixed = (results * merits.softmax(0)[..., None]).sum(0).to(x.dtype)
        return self.out(mixed.transpose(1, 2).flatten(2))


@with_bugs(
    "sequence",
    later_block_is_skipped_despite_the_prefix="PrefixAttention out",
    zero_bias_by_local_distance="PrefixAttention out relative",
    scores_grow_with_the_local_length="PrefixAttention out",
    blocks_are_merged_by_their_maxima="PrefixAttention out",
    padding_mask_does_not_travel="PrefixAttention out",
    merge_passes_no_gradient_to_its_weights="q k q.weight q.bias k.weight k.bias relative",
)
def ring_of_blocks(dtype, bug):
    def plan(model, mesh):
        become(model, RingAttention, bug)
        average_gradients(model)

    is_real = torch.arange(LENGTH) < torch.tensor([12, 12, 10, 11])[:, None]
    check_model(
        PrefixAttention().to(dtype), plan, (torch.randn(4, LENGTH, WIDTH, dtype=dtype), is_real), **CP
    )


class RewardModel(nn.Module):
    """Patches fill its image tokens. It prefers each even row to the next. Its positions start at zero."""

    def __init__(self):
        super().__init__()
        self.embed, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.project, self.head = nn.Linear(4, WIDTH), nn.Linear(WIDTH, 1, bias=False)

    def score(self, ids, at, patches, counts):
        images = self.project(patches)[torch.arange(len(ids))[:, None], (counts - 1).clamp(0, 3)]
        x = torch.where((ids == IMAGE)[..., None], images, self.embed(ids)) + self.positions[at]
        return self.head(x.tanh())[..., 0].float()

    def preference(self, sums):
        return -F.logsigmoid(8 * (sums[::2] - sums[1::2])).mean()

    def forward(self, ids, patches, lengths):
        at = torch.arange(LENGTH)
        scores = self.score(ids, at, patches, (ids == IMAGE).cumsum(1))
        loss = self.preference((scores * (at < lengths[:, None])).sum(1) / lengths)
        last = scores.gather(1, lengths[:, None] - 1)[:, 0]
        return {"loss": loss, "scores": scores.detach(), "last": last.detach()}


class ZigzagRewardModel(RewardModel):
    def forward(self, ids, patches, lengths):
        order = torch.arange(LENGTH).view(4, -1)[[0, 3, 1, 2]].flatten()
        at, in_a_row = own_part(order, 0), own_part(torch.arange(LENGTH), 0)
        counts = (ids == IMAGE).cumsum(1)[:, at]
        if self.bug == "patches_restart_on_each_rank":
            counts = (ids[:, at] == IMAGE).cumsum(1)
        scores = self.score(
            ids[:, at], in_a_row if self.bug == "zero_positions_ignore_the_zigzag" else at, patches, counts
        )
        is_real = at < lengths[:, None]
        count = 2 * is_real.sum(1) if self.bug == "rows_are_normalised_by_own_tokens" else lengths
        terms = (scores * is_real).sum(1) / count
        if self.bug == "sigmoid_comes_before_the_sum":
            loss = leaving(self.preference(2 * terms)) / 2
        else:
            loss = self.preference(leaving(terms))
        shuffled = gathered(scores.detach(), 1)
        whole = shuffled[:, order.argsort()]
        last = whole.gather(1, lengths[:, None] - 1)[:, 0]
        if self.bug == "last_token_is_sought_on_the_last_rank":
            last = whole.gather(
                1, order[LENGTH // 2 :][(order[LENGTH // 2 :] < lengths[:, None]).sum(1, True) - 1]
            )[:, 0]
        if self.bug == "zigzag_is_applied_again_to_undo_it":
            whole = shuffled[:, order]
        return {"loss": loss, "scores": whole, "last": last}


@with_bugs(
    "sequence",
    patches_restart_on_each_rank="head",
    zero_positions_ignore_the_zigzag="head positions",
    rows_are_normalised_by_own_tokens="RewardModel loss",
    sigmoid_comes_before_the_sum="RewardModel loss",
    last_token_is_sought_on_the_last_rank="RewardModel",
    zigzag_is_applied_again_to_undo_it="RewardModel",
)
def zigzag_rewards(dtype, bug):
    def plan(model, mesh):
        become(model, ZigzagRewardModel, bug)
        for weight in model.parameters():
            weight.register_hook(summed)

    ids = torch.randint(1, VOCABULARY, (4, LENGTH))
    ids[:2, 1:5] = IMAGE
    check_model(
        RewardModel().to(dtype), plan, (ids, torch.randn(4, 4, 4, dtype=dtype), torch.tensor([12, 7, 9, 5]))
    )


def discounted(rewards):
    at = torch.arange(rewards.shape[1])
    return rewards @ (DISCOUNT ** (at[:, None] - at)).tril().to(rewards.dtype)


def blurred(frames):
    return F.avg_pool1d(F.pad(frames.mT, (1, 1), "reflect"), 3, 1).mT


class Critic(nn.Module):
    """It predicts smooth returns, and remembers the last frame. The query of its pooling starts at zero."""

    bug = None

    def __init__(self):
        super().__init__()
        self.stem, self.mix, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)
        self.query = nn.Parameter(torch.zeros(WIDTH, 1))
        self.register_buffer("memory", torch.zeros(4, 1, WIDTH))

    def over_time(self, function, frames, unless):
        return function(frames)

    def last_frame(self, frames):
        return frames[:, -1:]

    def forward(self, x, rewards):
        x = self.stem(x)
        x = self.over_time(lambda x: F.group_norm(x.mT, 2).mT, x, "group_norm_over_own_frames")
        x = self.mix(self.over_time(blurred, x, "inner_edge_is_padded_by_reflection") + self.memory)
        self.memory.copy_(self.last_frame(x.detach()))
        shares = self.over_time(
            lambda scores: scores.softmax(1) * scores.shape[1],
            x @ self.query,
            "zero_query_pools_each_rank_apart",
        )
        values = self.head(x * shares)[..., 0].float()
        returns = self.over_time(discounted, rewards.float(), "returns_end_at_the_border")
        jumps = self.over_time(
            lambda row: row.diff(prepend=row[:, :1]), values, "jump_across_the_border_is_free"
        )
        return {"loss": F.mse_loss(values, returns) + jumps.abs().mean()}


class SplitCritic(Critic):
    def over_time(self, function, frames, unless):
        if self.bug == unless:
            return function(frames)
        return own_part(function(gathered_for_own_use(frames, 1)), 1)

    def last_frame(self, frames):
        source = 0 if self.bug == "memory_is_broadcast_from_the_first_rank" else 1
        return gathered(frames[None, :, -1:], 0)[source]


@with_bugs(
    "sequence",
    group_norm_over_own_frames="mix",
    inner_edge_is_padded_by_reflection="mix",
    memory_is_broadcast_from_the_first_rank="memory",
    zero_query_pools_each_rank_apart="head query",
    returns_end_at_the_border="Critic loss",
    jump_across_the_border_is_free="Critic loss head head.weight",
)
def critic_over_frames(dtype, bug):
    def plan(model, mesh):
        become(model, SplitCritic, bug)
        average_gradients(model)

    inputs = torch.randn(4, 8, WIDTH, dtype=dtype), torch.randn(4, 8, dtype=dtype) / 4
    check_model(Critic().to(dtype), plan, inputs, **CP)
