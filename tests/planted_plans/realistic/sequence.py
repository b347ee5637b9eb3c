"""A split sequence: packed attention, a convolution with a recurrence, and an encoder as in Megatron."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from training_plans.meshes import CP
from training_plans.nets import (
    HEAD,
    VOCABULARY,
    WIDTH,
    Attention,
    Mlp,
    both_ways,
    cross_entropy,
    gathered,
    own_part,
    summed,
)

from autotest import check_model
from planted_plans.switches import (
    average_gradients,
    become,
    gathered_for_own_use,
    largest,
    leaving,
    shard,
    with_bugs,
)

WINDOW, DECAY = 4, 0.8


def rotated(x, positions):
    angles = positions[:, None, None] * torch.tensor([1.0, 0.1])
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    real, imaginary = x.unflatten(-1, (-1, HEAD)).chunk(2, -1)
    return torch.cat([real * cos - imaginary * sin, real * sin + imaginary * cos], -1).flatten(2)


def visible(queries, keys, query_documents, key_documents, window):
    distance = queries[:, None] - keys
    is_near = (distance >= 0) & (distance < window)
    return (is_near & (query_documents[:, :, None] == key_documents[:, None]))[:, None]


class PackedAttention(Attention):
    """Rotary positions and a sliding window. `starts` marks the first token of each document."""

    def forward(self, x, starts):
        at, documents = torch.arange(x.shape[1]), starts.cumsum(1)
        mask = visible(at, at, documents, documents, WINDOW)
        return self.attend(rotated(self.q(x), at), rotated(self.k(x), at), self.v(x), attn_mask=mask)


class SplitPackedAttention(PackedAttention):
    offset = None

    def forward(self, x, starts):
        length, everywhere = x.shape[1], torch.arange(2 * x.shape[1])
        if self.offset is None or self.bug != "offset_is_cached_from_a_longer_batch":
            self.offset = dist.get_rank() * length
        at = torch.arange(length) + (0 if self.bug == "rotary_positions_restart" else self.offset)
        documents = gathered(starts, 1).cumsum(1)
        if self.bug == "documents_are_counted_on_each_rank":
            documents = gathered(starts.cumsum(1), 1)
        window = WINDOW
        if self.bug == "window_is_one_wider_for_remote_keys":
            window = WINDOW + (everywhere // length != dist.get_rank())
        mask = visible(own_part(everywhere, 0), everywhere, own_part(documents, 1), documents, window)
        k, v = gathered_for_own_use(rotated(self.k(x), at), 1), gathered_for_own_use(self.v(x), 1)
        return self.attend(rotated(self.q(x), at), k, v, attn_mask=mask)


class PackedLm(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.attention = nn.Embedding(VOCABULARY, WIDTH), PackedAttention()

    def forward(self, ids, starts):
        x = self.embed(ids)
        return x + self.attention(x, starts)


def packed_batch(length):
    starts = torch.zeros(4, length, dtype=torch.int64)
    starts[0, 2] = starts[1, length - 2] = 1
    return torch.randint(VOCABULARY, (4, length)), starts


@with_bugs(
    "sequence",
    rotary_positions_restart="attention attention.out",
    offset_is_cached_from_a_longer_batch="attention attention.out",
    documents_are_counted_on_each_rank="attention attention.out",
    window_is_one_wider_for_remote_keys="attention attention.out",
)
def packed_context(dtype, bug):
    def plan(model, mesh):
        become(model.attention, SplitPackedAttention, bug)
        average_gradients(model)

    check_model(PackedLm().to(dtype), plan, batches=[packed_batch(12), packed_batch(10)], **CP)


class RecurrentLm(nn.Module):
    """A causal convolution and a decaying state. It shifts its own labels."""

    def __init__(self):
        super().__init__()
        self.embed, self.taps = nn.Embedding(VOCABULARY, WIDTH), nn.Parameter(torch.randn(3, WIDTH) / 2)
        self.mix, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def halo(self, x):
        return torch.zeros_like(x[:, :2])

    def carried(self, states):
        return states

    def next_tokens(self, ids):
        return ids.roll(-1, 1)

    def forward(self, ids):
        x, at = self.embed(ids), torch.arange(ids.shape[1])
        padded = torch.cat([self.halo(x), x], 1)
        x = self.mix(sum(padded[:, tap : tap + len(at)] * self.taps[tap] for tap in range(3)))
        states = self.carried((DECAY ** (at[:, None] - at)).tril().to(x.dtype) @ x)
        return {"loss": cross_entropy(self.head(states), self.next_tokens(ids))}


class SplitRecurrentLm(RecurrentLm):
    def halo(self, x):
        tails = gathered_for_own_use(x[None, :, -2:], 0)
        before = tails[dist.get_rank() - 1]
        if self.bug == "halo_sends_no_gradient_back":
            before = before.detach()
        return before if self.bug == "halo_wraps_around_the_ring" else before * dist.get_rank()

    def carried(self, states):
        last = gathered_for_own_use(states[None, :, -1:], 0)[0] * dist.get_rank()
        ages = torch.arange(states.shape[1]) + (0 if self.bug == "carried_state_misses_one_decay" else 1)
        return states + last * (DECAY**ages)[:, None].to(states.dtype)

    def next_tokens(self, ids):
        if self.bug == "labels_are_shifted_after_the_split":
            return ids.roll(-1, 1)
        return own_part(gathered(ids, 1).roll(-1, 1), 1)


@with_bugs(
    "sequence",
    halo_sends_no_gradient_back="embed embed.weight RecurrentLm",
    halo_wraps_around_the_ring="mix",
    carried_state_misses_one_decay="head",
    labels_are_shifted_after_the_split="RecurrentLm loss head head.weight head.bias",
)
def recurrent_context(dtype, bug):
    def plan(model, mesh):
        become(model, SplitRecurrentLm, bug)
        average_gradients(model)

    check_model(RecurrentLm().to(dtype), plan, (torch.randint(VOCABULARY, (4, 16)),), **CP)


class PoolingEncoder(nn.Module):
    """Its branch has a scale that starts at zero. It records the largest input, as for quantisation."""

    def __init__(self):
        super().__init__()
        self.norm, self.mlp, self.head = nn.LayerNorm(WIDTH), Mlp(), nn.Linear(WIDTH, 4)
        self.scale = nn.Parameter(torch.zeros(WIDTH))
        self.register_buffer("peaks", torch.zeros(WIDTH))

    def forward(self, x):
        self.peaks.copy_(torch.maximum(self.peaks, x.detach().abs().amax((0, 1))))
        return self.head((x + self.scale * self.mlp(self.norm(x))).mean(1))


class SequenceParallelMlp(Mlp):
    def forward(self, x):
        if self.bug == "gather_slices_its_gradient":
            whole = both_ways(x, lambda own: gathered(own, 1), lambda gradient: own_part(gradient, 1))
        else:
            whole = gathered_for_own_use(x, 1)
        term = F.linear(self.act(self.up(whole)), self.down.weight)
        own = both_ways(term, lambda term: own_part(summed(term), 1), lambda gradient: gathered(gradient, 1))
        return own + self.down.bias


class SplitPoolingEncoder(PoolingEncoder):
    def forward(self, x):
        length = x.shape[1]
        is_real = own_part(torch.arange(length + 1) < length, 0)[:, None]
        x = own_part(F.pad(x, (0, 0, 0, 1)), 1)
        peaks = x.detach().abs().amax((0, 1))
        peaks = peaks if self.bug == "peaks_of_the_own_tokens" else largest(peaks)
        self.peaks.copy_(torch.maximum(self.peaks, peaks))
        x = x + self.scale * self.mlp(self.norm(x))
        x = x if self.bug == "padding_token_is_pooled" else x * is_real
        return self.head(leaving(x.sum(1)) / length)


@with_bugs(
    "sequence",
    gather_slices_its_gradient="mlp norm norm.weight norm.bias",
    row_bias_learns_from_own_tokens="mlp mlp.down.bias",
    padding_token_is_pooled="head scale",
    peaks_of_the_own_tokens="peaks",
)
def odd_sequence(dtype, bug):
    def plan(model, mesh):
        mlp = model.mlp
        for layer, name, dim in ((mlp.up, "weight", 0), (mlp.up, "bias", 0), (mlp.down, "weight", 1)):
            shard(layer, name, dim)
        for weight in (model.scale, *model.norm.parameters()):
            weight.register_hook(summed)
        if bug != "row_bias_learns_from_own_tokens":
            mlp.down.bias.register_hook(summed)
        become(mlp, SequenceParallelMlp, bug)
        become(model, SplitPoolingEncoder, bug)

    check_model(PoolingEncoder().to(dtype), plan, (torch.randn(4, 7, WIDTH, dtype=dtype),))
