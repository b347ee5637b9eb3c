"""Tensor parallelism by hand: a split vocabulary, grouped attention, and an MLP with an adapter."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from training_plans.nets import (
    HEAD,
    VOCABULARY,
    WIDTH,
    Mlp,
    both_ways,
    cross_entropy,
    gathered,
    own_part,
    summed,
)

from autotest import check_model
from planted_plans.switches import become, clip, entering, largest, leaving, shard, with_bugs

SMOOTHING, ROWS = 0.1, (VOCABULARY + 1) // 2


class SmoothedLm(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mlp = nn.Embedding(VOCABULARY, WIDTH), Mlp()
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, ids, labels):
        x = self.embed(ids)
        logits = self.head(x + self.mlp(x))
        loss = cross_entropy(logits, labels, label_smoothing=SMOOTHING)
        return {"loss": loss, "predicted": logits.argmax(-1)}


class SplitEmbedding(nn.Embedding):
    def forward(self, ids):
        ids = ids - dist.get_rank() * ROWS
        is_own = (ids >= 0) & (ids < (ROWS - 1 if self.bug == "last_id_of_a_shard_is_masked" else ROWS))
        return leaving(F.embedding(ids.clamp(0, ROWS - 1), self.weight) * is_own[..., None])


class SplitVocabulary(SmoothedLm):
    def forward(self, ids, labels):
        x = self.embed(ids)
        logits = self.head(entering(x + self.mlp(x))).float()
        columns = torch.arange(ROWS) + dist.get_rank() * ROWS
        is_real = columns < VOCABULARY
        masked = logits.masked_fill(~is_real, -torch.inf)
        top = largest(masked.amax(-1, keepdim=True))
        counted = logits if self.bug == "padding_row_is_in_the_softmax" else masked
        log_sum = leaving((counted - top).exp().sum(-1)).log() + top[..., 0]
        target = leaving((logits * (columns == labels[..., None])).sum(-1))
        if self.bug == "smoothing_over_the_own_shard":
            mean = (logits * is_real).sum(-1) / is_real.sum()
        else:
            mean = leaving((logits * is_real).sum(-1)) / VOCABULARY
        loss = (log_sum - (1 - SMOOTHING) * target - SMOOTHING * mean).mean()
        predicted = gathered(masked.detach(), -1)[..., :VOCABULARY].argmax(-1)
        if self.bug == "prediction_lacks_its_shards_offset":
            predicted = predicted % ROWS
        return {"loss": loss, "predicted": predicted}


@with_bugs(
    "tensor",
    last_id_of_a_shard_is_masked="embed",
    padding_row_is_in_the_softmax="SmoothedLm loss head.weight",
    smoothing_over_the_own_shard="SmoothedLm loss head.weight",
    prediction_lacks_its_shards_offset="SmoothedLm",
)
def split_vocabulary(dtype, bug):
    def plan(model, mesh):
        for layer in (model.embed, model.head):
            layer.weight = nn.Parameter(own_part(F.pad(layer.weight.detach(), (0, 0, 0, 1)), 0))
        become(model.embed, SplitEmbedding, bug)
        become(model, SplitVocabulary, bug)

    ids = torch.randint(1, 9, (4, 6)) + ROWS * torch.randint(2, (4, 6))
    check_model(SmoothedLm().to(dtype), plan, (ids, torch.randint(VOCABULARY, (4, 6))))


class GroupedAttention(nn.Module):
    """Eight heads share four heads of keys. It has ALiBi and a norm of the keys, and returns its cache."""

    bug = None

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, heads * HEAD, bias=False) for heads in (8, 4, 4))
        self.k_norm, self.out = nn.RMSNorm(HEAD, eps=1e-6), nn.Linear(8 * HEAD, WIDTH, bias=False)

    def slopes(self, heads):
        return 2 ** (-8 * torch.arange(1, heads + 1) / heads)

    def forward(self, x):
        q, raw, v = (layer(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        k = self.k_norm(raw)
        cache = {"keys": (raw if self.bug == "cache_has_keys_from_before_the_norm" else k).detach()}
        if self.bug == "key_heads_are_tiled":
            k, v = k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1)
        else:
            k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        distance = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
        bias = (-self.slopes(q.shape[1])[:, None, None] * distance).masked_fill(distance < 0, -torch.inf)
        mixed = F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype))
        return self.out(mixed.transpose(1, 2).flatten(2)), cache


class SplitHeads(GroupedAttention):
    def slopes(self, heads):
        if self.bug == "slopes_for_the_local_head_count":
            return super().slopes(heads)
        return own_part(super().slopes(2 * heads), 0)

    def forward(self, x):
        term, cache = super().forward(entering(x))
        return leaving(term), cache


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.attention = nn.Linear(WIDTH, WIDTH), GroupedAttention()

    def forward(self, x):
        mixed, cache = self.attention(x := self.first(x))
        return x + mixed, cache


@with_bugs(
    "tensor",
    slopes_for_the_local_head_count="attention attention.out",
    key_heads_are_tiled="attention attention.out",
    cache_has_keys_from_before_the_norm="attention Decoder",
    norm_of_the_keys_learns_from_own_heads="attention.k_norm attention.k_norm.weight",
)
def split_grouped_heads(dtype, bug):
    def plan(model, mesh):
        attention = model.attention
        for layer, dim in ((attention.q, 0), (attention.k, 0), (attention.v, 0), (attention.out, 1)):
            shard(layer, "weight", dim)
        if bug != "norm_of_the_keys_learns_from_own_heads":
            attention.k_norm.weight.register_hook(summed)
        become(attention, SplitHeads, bug)

    check_model(Decoder().to(dtype), plan, (torch.randn(2, 8, WIDTH, dtype=dtype),))


class AdaptedMlp(nn.Module):
    """It norms its hidden units. Its bias and its adapter's second matrix start at zero."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 32, bias=False), nn.Linear(32, WIDTH, bias=False)
        self.lora_a, self.lora_b = nn.Linear(32, 4, bias=False), nn.Linear(4, WIDTH, bias=False)
        self.bias = nn.Parameter(torch.zeros(WIDTH))
        nn.init.zeros_(self.lora_b.weight)

    def forward(self, x):
        hidden = F.silu(self.up(x))
        hidden = hidden * hidden.square().mean(-1, keepdim=True).rsqrt()
        return self.down(hidden) + self.lora_b(self.lora_a(hidden)) + self.bias


class SplitAdaptedMlp(AdaptedMlp):
    def forward(self, x):
        hidden = F.silu(self.up(entering(x)))
        going_back = torch.clone if self.bug == "statistic_is_summed_only_forward" else summed
        hidden = hidden * (both_ways(hidden.square().sum(-1, keepdim=True), summed, going_back) / 32).rsqrt()
        low = leaving(self.lora_a(hidden))
        if self.bug == "adapter_sums_its_gradient_again":
            low = entering(low)
        if self.bug == "every_rank_adds_the_zero_bias":
            return leaving(self.down(hidden) + self.bias) + self.lora_b(low)
        return leaving(self.down(hidden)) + self.lora_b(low) + self.bias


@with_bugs(
    "tensor",
    statistic_is_summed_only_forward="0 0.up 0.up.weight",
    adapter_sums_its_gradient_again="0 0.lora_a 0.lora_a.weight",
    every_rank_adds_the_zero_bias="0",
    maximum_norms_are_summed="before_step",
)
def split_adapted_mlp(dtype, bug):
    def plan(model, mesh):
        for layer, dim in ((model[0].up, 0), (model[0].down, 1), (model[0].lora_a, 1)):
            shard(layer, "weight", dim)
        become(model[0], SplitAdaptedMlp, bug)

    def clip_by_maximum(model):
        gradients = [weight.grad for weight in model.parameters()]
        norm = torch.stack([gradient.abs().max() for gradient in gradients]).max()
        if isinstance(model[0], SplitAdaptedMlp):
            norm = summed(norm) if bug == "maximum_norms_are_summed" else largest(norm)
        clip(gradients, norm, 10.0)
        return norm

    inputs = (torch.randn(8, WIDTH, dtype=dtype),)
    check_model(nn.Sequential(AdaptedMlp()).to(dtype), plan, inputs, before_step=clip_by_maximum)
