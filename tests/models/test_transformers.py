"""Real architectures under tensor parallelism, FSDP and both."""

import pytest
import torch
from model_plans import ARCHITECTURES, fsdp, tensor_parallel, tokens

from autotest import check_model, globaltest

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
MODELS = pytest.mark.parametrize("name", ARCHITECTURES)


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=1e-2)


@MODELS
@DTYPES
@globaltest(min_ranks=2)
def test_tensor_parallel(name, dtype):
    model = ARCHITECTURES[name]().to(dtype)
    check_model(model, tensor_parallel, tokens(), mesh={"tp": 2}, optimizer=adam, steps=2)


@MODELS
@DTYPES
@globaltest(min_ranks=2)
def test_fsdp_with_checkpoints_and_tied_weights(name, dtype):
    model = ARCHITECTURES[name](tied=True).to(dtype)
    model.activation_checkpointing_enable()
    check_model(model, fsdp, tokens(), mesh={"dp": 2}, data_parallel="dp", optimizer=adam, steps=2)


@MODELS
@DTYPES
@globaltest(min_ranks=4)
def test_both(name, dtype):
    def both(model, mesh):
        tensor_parallel(model, mesh["tp"])
        fsdp(model, mesh["dp"])

    model = ARCHITECTURES[name]().to(dtype)
    check_model(model, both, tokens(), mesh={"dp": 2, "tp": 2}, data_parallel="dp", optimizer=adam, steps=2)
