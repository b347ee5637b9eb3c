"""Real architectures under tensor parallelism and FSDP at once, on four ranks."""

import pytest
import torch
from model_plans import ARCHITECTURES, fsdp, tensor_parallel, tokens
from transformers import LlamaForCausalLM, PhiForCausalLM  # noqa: F401  (once, and not on each rank)

from autotest import check_model, globaltest


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=1e-2)


def both(model, mesh):
    tensor_parallel(model, mesh["tp"])
    fsdp(model, mesh["dp"])


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@globaltest(min_ranks=4)
def test_both(name, dtype):
    model = ARCHITECTURES[name]().to(dtype)
    check_model(model, both, tokens(), mesh={"dp": 2, "tp": 2}, data_parallel="dp", optimizer=adam, steps=2)
