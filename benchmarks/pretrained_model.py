"""Time and memory of `check_model` on a pretrained model under FSDP. It downloads the model.

pytest -s benchmarks/pretrained_model.py
"""

import resource
import time
from typing import Any

import torch
from torch.distributed.fsdp import fully_shard

from autotest import check_model, globaltest

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["A shard holds one part of a tensor, and", "The sum of the terms on all the ranks is"]


def fsdp(model: Any, mesh: Any) -> None:
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)


@globaltest
def test_pretrained_model() -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, use_cache=False)
    ids = torch.tensor([each[:8] for each in AutoTokenizer.from_pretrained(NAME)(TEXTS)["input_ids"]])
    weights = sum(each.nbytes for each in model.parameters())
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, time.monotonic()
    check_model(
        model,
        fsdp,
        {"input_ids": ids, "labels": ids},
        data_parallel="dp",
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=1e-3),
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(
        f"\nrank {torch.distributed.get_rank()}: {time.monotonic() - start:.0f} s, peak {peak / 1e9:.1f} GB; "
        f"the call added {(peak - before) / weights:.1f} times the weights' {weights / 1e9:.2f} GB"
    )
