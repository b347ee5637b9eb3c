"""Check torchtitan's Llama and DeepSeek-V3 under their own `parallelize_fn`, on the CPU.

pip install --no-deps torchtitan==0.2.2 tyro docstring_parser typeguard einops
pytest benchmarks/torchtitan_plans.py --autotest-ranks=2  # and again with 4

With torchtitan 0.2.2, DeepSeek-V3 fails under tensor parallelism, at the router's gradient.
"""

import functools
import sys
from importlib import import_module
from typing import Any
from unittest.mock import MagicMock

import pytest
import torch
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention import SDPBackend

from autotest import check_model, globaltest

VOCABULARY, LENGTH = 64, 8
# torchtitan imports these for its data loaders, logs and GPU kernels, none of which run here.
STAND_INS = (
    *("triton", "triton.language", "datasets", "datasets.distributed"),
    *("torchdata", "torchdata.stateful_dataloader", "torch.utils.tensorboard"),
)


@functools.cache
def titan(name: str) -> Any:
    import_module("torch._inductor.compile_fx")  # it must find that triton is missing
    absent = {
        each: MagicMock(StatefulDataLoader=type("Loader", (), {}))
        for each in STAND_INS
        if each not in sys.modules
    }
    sys.modules.update(absent)
    try:
        return import_module(f"torchtitan.{name}")
    finally:
        for each in absent:
            del sys.modules[each]


@pytest.fixture(autouse=True)
def histc_of_integers(monkeypatch: pytest.MonkeyPatch) -> None:
    """The router counts its tokens with a kernel that only CUDA has."""
    histc = torch.histc
    monkeypatch.setattr(torch, "histc", lambda x, **options: histc(x.float(), **options).to(x.dtype))


def built(name: str) -> tuple[Any, Any]:
    """A small model, and its `parallelize_fn`."""
    package = titan(f"models.{name}")
    sizes = {"dim": 32, "n_layers": 2, "n_heads": 4, "vocab_size": VOCABULARY, "max_seq_len": LENGTH}
    if name == "llama3":
        args = package.TransformerModelArgs(**sizes, n_kv_heads=2, multiple_of=16)
    else:
        experts = package.MoEArgs(num_experts=4, top_k=2, score_before_experts=False, use_grouped_mm=False)
        heads = {"kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 8}
        args = package.DeepSeekV3ModelArgs(**sizes, **heads, inter_dim=64, moe_inter_dim=16, moe_args=experts)
        args.moe_impl = "standard"  # the trainer sets it
    spec = package.get_train_spec()
    model = spec.model_cls(args)
    with torch.no_grad():
        model.init_weights(buffer_device=torch.device("cpu"))
        for each in model.parameters():
            each.add_(0.05 * torch.randn_like(each))
    for module in model.modules():
        if hasattr(module, "sdpa_backends"):
            module.sdpa_backends = [SDPBackend.MATH]
    return model, spec.parallelize_fn


def step(model: Any, batch: Any) -> torch.Tensor:
    tokens, labels = batch
    loss = torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1).float(), labels.flatten())
    loss.backward()
    return loss


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(("dp", "tp"), [(2, 1), (1, 2), (2, 2)], ids=["fsdp", "tp", "both"])
@pytest.mark.parametrize("name", ["llama3", "deepseek_v3"])
@globaltest(min_ranks=2)
def test_plan(name: str, dp: int, tp: int, precision: str) -> None:
    ranks = torch.distributed.get_world_size()
    if dp * tp != ranks:
        pytest.skip(f"it is for {dp * tp} ranks")
    model, parallelize_fn = built(name)
    job = titan("config").JobConfig()
    job.training.seq_len, job.training.mixed_precision_param = LENGTH, precision
    job.parallelism.disable_loss_parallel = True
    if name == "deepseek_v3":  # a recomputed layer would add to `tokens_per_expert` a second time
        job.activation_checkpoint.mode = "none"
    titan("distributed.parallel_dims").device_type = "cpu"  # without an accelerator it assumes CUDA
    dims = titan("distributed").ParallelDims(1, dp, cp=1, tp=tp, pp=1, ep=1, etp=1, world_size=ranks)

    def parallelize(model: Any, _: Any) -> None:
        parallelize_fn(model, dims, job)
        for module in model.modules():
            if isinstance(module, FSDPModule):
                # torchtitan's trainer divides the loss by the tokens of all ranks, and `step` does not.
                module.set_gradient_divide_factor(dp)
                module.set_force_sum_reduction_for_comms(True)  # gloo has no PREMUL_SUM

    check_model(
        model,
        parallelize,
        batches=[tuple(torch.randint(VOCABULARY, (2, 4, LENGTH))) for _ in range(2)],
        mesh={"dp": dp, "tp": tp},
        data_parallel="dp",
        step=step,
        optimizer=torch.optim.AdamW,
        compute_dtype=torch.bfloat16 if precision == "bfloat16" else None,
    )
