"""Real architectures under tensor parallelism, FSDP and both."""

from pathlib import Path

import pytest
import torch
from harness import run_pytest
from model_plans import ARCHITECTURES, fsdp, tensor_parallel, tokens

from autotest import check_model, globaltest

TESTS = Path(__file__).parents[1]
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


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({"cache_implementation": "static"}, torch.float32),
        ({"num_beams": 2, "return_dict_in_generate": True, "output_scores": True}, torch.bfloat16),
        ({"do_sample": True, "top_k": 20, "top_p": 0.8}, torch.bfloat16),
    ],
    ids=["greedy", "beams", "sampling"],
)
@globaltest(min_ranks=2)
def test_generation(options, dtype):
    def generate(model, ids):
        return model.generate(ids, max_new_tokens=3, use_cache=True, **options)

    model = ARCHITECTURES["llama"]().to(dtype).eval()
    check_model(model, tensor_parallel, torch.arange(64).view(4, 16), mesh={"tp": 2}, step=generate)


def test_both(tmp_path):
    """This session may have two ranks, so it starts four of its own."""
    run = run_pytest(tmp_path, "architectures", "-o", f"pythonpath='{TESTS}'", ranks=4)
    assert [test["outcome"] for test in run.report["tests"]] == ["passed"] * 4, run.output
