"""Settings and made-up data that the scripts share. Each setting comes from the environment."""

import os

import torch
import torch.distributed as dist


def setting(name, default):
    return type(default)(os.environ.get(name, default))


RANK, WORLD = setting("RANK", 0), setting("WORLD_SIZE", 1)
BUG, SEED, STEPS = setting("BUG", ""), setting("SEED", 0), setting("STEPS", 4)
PRECISION = setting("PRECISION", "float32")
DTYPE = {"float32": torch.float32, "autocast": torch.float32, "bfloat16": torch.bfloat16}[PRECISION]
BATCH, LENGTH, VOCAB, FEATURES = 16, setting("LENGTH", 12), 64, 10
IGNORED = -100


def autocast():
    return torch.autocast("cpu", torch.bfloat16, enabled=PRECISION == "autocast")


def generator(number):
    return torch.Generator().manual_seed(1000 * SEED + number)


def token_batch(step, ragged=False):
    """Tokens and labels for all ranks together. With `ragged`, later rows tend to have longer prompts."""
    draws = generator(step)
    tokens = torch.randint(1, VOCAB, (BATCH, LENGTH), generator=draws)
    labels = (5 * tokens + 3) % VOCAB
    if ragged:
        prompts = torch.randint(LENGTH - 1, (BATCH, 1), generator=draws).sort(0).values
        labels[torch.arange(LENGTH) < prompts] = IGNORED
    return tokens, labels


def regression_batch(step, size=BATCH):
    inputs = torch.randn(size, FEATURES, generator=generator(step))
    return inputs.to(DTYPE), torch.cos(inputs[:, :3] * inputs[:, 3:6])


def share(batch, rank=RANK, ranks=WORLD):
    """One rank's rows."""
    return [tensor.chunk(ranks)[rank] for tensor in batch]


def cross_entropy(logits, labels, **options):
    return torch.nn.functional.cross_entropy(logits.float().flatten(0, -2), labels.flatten(), **options)


def squared_error(outputs, targets):
    return (outputs.float() - targets.float()).square().mean()


def log(step, loss):
    if RANK == 0:
        print(f"step {step + 1}: loss {loss.item():.5f}")


def finish():
    """A rank that leaves while gloo's threads still hold its tensors can abort at exit."""
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
