"""Fine-tuning on padded prompts and answers under DDP, with a small penalty on the softmax's normaliser."""

import torch
import torch.distributed as dist
from common import (
    BATCH,
    BUG,
    DTYPE,
    IGNORED,
    LENGTH,
    SEED,
    STEPS,
    VOCAB,
    WORLD,
    autocast,
    cross_entropy,
    finish,
    generator,
    log,
    share,
)
from nets import Decoder

END = 0  # also pads
ACCUM = 2


def conversations(step):
    """Rows are sorted by length, and some have no prompt."""
    draws, positions = generator(step), torch.arange(LENGTH)
    tokens = torch.randint(1, VOCAB, (BATCH, LENGTH), generator=draws)
    ends = torch.randint(5, LENGTH, (BATCH, 1), generator=draws).sort(0).values
    tokens[positions >= ends] = END
    is_padding = tokens == END if BUG == "end_masked_as_padding" else positions > ends
    prompts = torch.arange(BATCH)[:, None] % 4
    is_prompt = positions <= prompts if BUG == "prompt_one_too_long" else positions < prompts
    return tokens, tokens.masked_fill(is_padding | is_prompt, IGNORED)


def count_targets(labels):
    count = ((labels if BUG == "counted_before_shift" else labels[:, 1:]) != IGNORED).sum()
    if BUG == "largest_count":
        dist.all_reduce(count, dist.ReduceOp.MAX)
        return count * WORLD
    dist.all_reduce(count)
    return count


def summed_loss(logits, labels):
    logits = logits[:, :-1].float()
    labels = labels[:, :-1] if BUG == "labels_not_shifted" else labels[:, 1:]
    penalty = 0.01 * logits.logsumexp(-1).square()
    if BUG != "padding_penalised":
        penalty = penalty * (labels != IGNORED)
    if BUG == "softmax_twice":
        logits = logits.softmax(-1)
    smoothing = 0.0 if BUG == "smoothing_dropped" else 0.05
    return cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing) + penalty.sum()


dist.init_process_group("gloo")
torch.manual_seed(SEED)
model = torch.nn.parallel.DistributedDataParallel(Decoder(depth=1).to(DTYPE))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for step in range(STEPS):
    batch = share(conversations(step))
    if step == 0 or BUG != "count_of_first_step":
        targets = count_targets(batch[1])
    for micro_step in range(ACCUM):
        tokens, labels = share(batch, micro_step, ACCUM)
        with autocast():
            logits = model(tokens)
        loss = summed_loss(logits, labels) * WORLD / targets
        loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    log(step, loss)
finish()
