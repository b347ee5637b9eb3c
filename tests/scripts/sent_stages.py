"""A pipeline by hand with send and recv. Each block has a scale by depth and a penalty on its output."""

import torch
import torch.distributed as dist
from common import (
    BATCH,
    BUG,
    DTYPE,
    LENGTH,
    RANK,
    SEED,
    STEPS,
    VOCAB,
    WORLD,
    autocast,
    cross_entropy,
    finish,
    share,
    token_batch,
)
from exchanges import squared_norm, summed
from nets import WIDTH, Block
from torch import nn

DEPTH, MICRO_BATCHES, PENALTY, LIMIT = 2, 4, 0.01, 0.25
IS_FIRST, IS_LAST = RANK == 0, RANK == WORLD - 1
SHAPE = (BATCH // MICRO_BATCHES, LENGTH, WIDTH)


class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        embed, head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)
        blocks = [Block() for _ in range(DEPTH)]
        own = torch.arange(DEPTH).chunk(WORLD)[RANK].tolist()
        self.embed = embed if IS_FIRST else None
        self.blocks = nn.ModuleDict({str(index): blocks[index] for index in own})
        self.head = head if IS_LAST else None

    def forward(self, x):
        if IS_FIRST:
            x = self.embed(x)
        penalty = 0
        for place, (index, block) in enumerate(self.blocks.items()):
            depth = place if BUG == "depth_counted_in_the_stage" else int(index)
            x = torch.lerp(x, block(x), (depth + 1) ** -0.5)
            penalty = penalty + PENALTY * x.float().square().mean()
        if IS_LAST or BUG == "final_norm_on_each_stage":
            x = nn.functional.layer_norm(x, [WIDTH])
        return self.head(x) if IS_LAST else x, penalty


def receive(sender, buffer=None):
    buffer = torch.empty(SHAPE, dtype=DTYPE) if buffer is None else buffer
    dist.recv(buffer.data, sender)
    return buffer.data


def forward(batch, index):
    tokens, labels = share(batch, index, MICRO_BATCHES)
    if BUG == "labels_one_micro_batch_ahead":  # as if every stage had begun at the same tick
        labels = share(batch, (index + RANK) % MICRO_BATCHES, MICRO_BATCHES)[1]
    buffer = inbox if BUG == "receive_buffer_reused" else None
    inputs = tokens if IS_FIRST else receive(RANK - 1, buffer).requires_grad_()
    with autocast():
        outputs, loss = model(inputs)
    if IS_LAST:
        return inputs, outputs, (loss + cross_entropy(outputs, labels)) / MICRO_BATCHES
    dist.send(outputs.detach(), RANK + 1)
    return inputs, outputs, loss if BUG == "early_penalty_not_divided" else loss / MICRO_BATCHES


def backward(inputs, outputs, loss, is_drained):
    if IS_LAST:
        loss.backward()
    else:
        gradient = receive(RANK + 1)
        if BUG == "early_penalty_dropped":
            outputs.backward(gradient)
        elif BUG != "last_backward_skipped" or not is_drained:
            torch.autograd.backward([outputs, loss], [gradient, None])
    if not IS_FIRST:
        dist.send(inputs.grad.contiguous(), RANK - 1)


dist.init_process_group("gloo")
torch.manual_seed(SEED)
model = Stage().to(DTYPE)
inbox = torch.empty(SHAPE, dtype=DTYPE)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for step in range(STEPS):
    batch = token_batch(step)
    waiting = [forward(batch, index) for index in range(MICRO_BATCHES)]
    loss = sum(term.detach() for _, _, term in waiting)
    while waiting:
        oldest_first = IS_LAST or BUG != "gradients_in_reverse_order"
        micro_batch = waiting.pop(0 if oldest_first else -1)
        backward(*micro_batch, is_drained=not waiting)
    squares = squared_norm(model.parameters())
    norm = (squares if BUG == "clipped_by_stage" else summed(squares)).sqrt()
    torch.nn.utils.clip_grads_with_norm_(model.parameters(), LIMIT, norm)
    optimizer.step()
    optimizer.zero_grad()
    loss = summed(loss)
    if IS_LAST:
        print(f"step {step + 1}: loss {loss.item():.5f}")
finish()
