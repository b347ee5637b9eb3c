"""`fully_shard` on a frozen decoder that trains low-rank adapters, the embedding and the head's new words."""

import torch
import torch.distributed as dist
from common import (
    BUG,
    DTYPE,
    IGNORED,
    RANK,
    SEED,
    STEPS,
    VOCAB,
    WORLD,
    autocast,
    cross_entropy,
    finish,
    log,
    share,
    token_batch,
)
from exchanges import summed
from nets import WIDTH, Decoder
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

ADAPTER_WIDTH, ALPHA, OLD_WORDS, PADDING, LIMIT = 4, 8, 48, 0, 0.1
FIRST_ROW = RANK * VOCAB // WORLD


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.narrow = nn.Linear(WIDTH, ADAPTER_WIDTH, bias=False)
        self.widen = nn.Linear(ADAPTER_WIDTH, WIDTH, bias=False)
        nn.init.zeros_(self.widen.weight)

    def forward(self, x):
        scale = ALPHA if BUG == "alpha_not_divided" else ALPHA / ADAPTER_WIDTH
        change = self.widen(self.narrow(x.detach() if BUG == "adapter_input_detached" else x))
        return self.base(x) + scale * change


def hold_fixed_rows():
    rows = torch.arange(VOCAB // WORLD)
    words = rows if BUG == "old_words_by_local_row" else FIRST_ROW + rows
    model.head.weight.grad.to_local()[words < OLD_WORDS] = 0
    words = rows if BUG == "padding_row_of_each_shard" else FIRST_ROW + rows
    model.embed.weight.grad.to_local()[words == PADDING] = 0


def clip():
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in trained]).full_tensor()
    if BUG == "whole_norm_reduced_again":
        norm = summed(norm.square()).sqrt()
    for weight in trained:
        weight.grad.to_local().mul_((LIMIT / norm).clamp(max=1))


dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (WORLD,))
torch.manual_seed(SEED)
model = Decoder(depth=1).requires_grad_(False)
model.embed.requires_grad_(True)
model.head.requires_grad_(True)
attention = model.blocks[0].attention
attention.query, attention.value = Adapted(attention.query), Adapted(attention.value)
model.to(DTYPE)
for module in (model.blocks[0], model):
    fully_shard(module, mesh=mesh)
    module.set_gradient_divide_factor(1)
    module.set_force_sum_reduction_for_comms(True)
trained = [weight for weight in model.parameters() if weight.requires_grad]
optimizer = torch.optim.AdamW(trained, lr=0.01, weight_decay=0)

for step in range(STEPS):
    tokens, labels = share(token_batch(step, ragged=True))
    with autocast():
        loss = cross_entropy(model(tokens), labels, reduction="sum") / summed((labels != IGNORED).sum())
    if BUG == "mean_undone_though_summed":
        loss = loss * WORLD
    loss.backward()
    if BUG == "shards_averaged_like_replicas":
        for weight in trained:
            weight.grad.to_local().copy_(summed(weight.grad.to_local()) / WORLD)
    hold_fixed_rows()
    clip()
    optimizer.step()
    optimizer.zero_grad()
    log(step, summed(loss))
finish()
