"""Data parallelism on two sources of corrupted text, with adaptive clipping. It takes --out and --resume."""

import argparse
import math
from pathlib import Path

import torch
import torch.distributed as dist
from common import (
    BATCH,
    BUG,
    DTYPE,
    RANK,
    SEED,
    autocast,
    cross_entropy,
    finish,
    generator,
    log,
    setting,
    share,
    token_batch,
)
from exchanges import sum_gradients
from nets import Decoder

STEPS, SAVE_EVERY, THAW_STEP, RATE, CORRUPTED = setting("STEPS", 8), 2, 2, 0.01, 0.15
parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--resume", action="store_true")
arguments = parser.parse_args()


def save(steps_done):
    if RANK == 0:
        weights = model.state_dict()
        if BUG == "weights_saved_in_float16":
            weights = {name: weight.half() for name, weight in weights.items()}
        state = {
            "steps_done": steps_done,
            "model": weights,
            "optimizer": optimizer.state_dict(),
            "progress": progress,
            "corruption": corruption.get_state(),
        }
        torch.save(state, arguments.out / "unfinished.pt")
        (arguments.out / "unfinished.pt").replace(arguments.out / "last.pt")
    dist.barrier()


def load():
    state = torch.load(arguments.out / "last.pt")
    model.load_state_dict(state["model"])
    if BUG == "head_reset_after_loading":
        model.head.reset_parameters()
    optimizer.load_state_dict(state["optimizer"])
    moments, attention = optimizer.state, model.blocks[0].attention
    if BUG == "moments_in_another_order":
        key, value = attention.key.weight, attention.value.weight
        moments[key], moments[value] = moments[value], moments[key]
    if BUG == "largest_moments_lost":
        for of_weight in moments.values():
            of_weight["max_exp_avg_sq"].zero_()
    if BUG == "clipping_limit_lost":
        del state["progress"]["limit"]
    if BUG == "second_source_from_the_start":
        del state["progress"]["code"]
    progress.update(state["progress"])
    if BUG != "corruption_seeded_again":
        corruption.set_state(state["corruption"])
    if state["steps_done"] > THAW_STEP and BUG != "frozen_again":
        model.embed.requires_grad_(True)
    return state["steps_done"]


def next_batch():
    """Three quarters of its rows are prose, and the others code."""
    prose, code = token_batch(progress["prose"]), token_batch(500 + progress["code"])
    progress["prose"] += 1
    progress["code"] += 1
    cut = 3 * BATCH // 4
    tokens, labels = (
        torch.cat([first[:cut], second[cut:]]) for first, second in zip(prose, code, strict=True)
    )
    return tokens.masked_fill(torch.rand(tokens.shape, generator=corruption) < CORRUPTED, 0), labels


dist.init_process_group("gloo")
torch.manual_seed(SEED)
model = Decoder(depth=1).to(DTYPE)
model.embed.requires_grad_(False)
optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), amsgrad=True)
progress, corruption = {"prose": 0, "code": 0, "limit": 0.1}, generator(900)
start = load() if arguments.resume else 0
horizon = STEPS - start if BUG == "horizon_of_the_remaining_steps" else STEPS

for step in range(start, STEPS):
    if step == THAW_STEP:
        model.embed.requires_grad_(True)
    optimizer.param_groups[0]["lr"] = RATE * (0.55 + 0.45 * math.cos(math.pi * min(1, step / horizon)))
    tokens, labels = share(next_batch())
    with autocast():
        loss = cross_entropy(model(tokens), labels)
    (loss * len(tokens) / BATCH).backward()
    sum_gradients(weight for weight in model.parameters() if weight.requires_grad)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), progress["limit"])
    progress["limit"] += 0.1 * (norm.item() - progress["limit"])
    optimizer.step()
    optimizer.zero_grad()
    log(step, loss)
    if (step + 1) % SAVE_EVERY == 0:
        save(step + 1)
finish()
