"""The training script that `script_cost.py` times: DDP and AdamW on a causal language model.

Each rank leaves its peak memory and the time of its loop in a file.
"""

import argparse
import json
import resource
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

LENGTH = 128


def build(name: str) -> Any:
    if name != "tiny":
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
    sizes: Any = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, use_cache=False, **sizes))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", required=True)
    parser.add_argument("--tokens", type=int, required=True, help="in a step, on all ranks together")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--figures", type=Path, required=True)
    given = parser.parse_args()

    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    language_model = build(given.model).train()
    model = torch.nn.parallel.DistributedDataParallel(language_model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    draws, start = torch.Generator().manual_seed(1), time.monotonic()
    for _ in range(given.steps):
        batch = torch.randint(
            language_model.config.vocab_size, (given.tokens // LENGTH, LENGTH), generator=draws
        )
        tokens = batch.chunk(ranks)[rank]
        model(input_ids=tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    figures = {
        "loop": time.monotonic() - start,
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "largest": max(parameter.nbytes for parameter in model.parameters()),
    }
    (given.figures / f"{rank}-of-{ranks}.json").write_text(json.dumps(figures))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
