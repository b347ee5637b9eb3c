"""Check a small model made of megatron-core's layers against a plain one, on the CPU.

pip install --no-deps megatron-core==0.16.1
pytest benchmarks/megatron_layers.py

The layers have other names than the plain ones, and one fuses two weights. `test_a_fault` is due to fail.
"""

from importlib import import_module
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autotest import check_model, globaltest

VOCABULARY, WIDTH, INNER = 32, 16, 24


class Plain(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.LayerNorm(WIDTH)
        self.gate, self.up = nn.Linear(WIDTH, INNER, bias=False), nn.Linear(WIDTH, INNER, bias=False)
        self.down, self.head = nn.Linear(INNER, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        h = self.norm(x := self.embed(tokens))
        logits = self.head(x + self.down(F.silu(self.gate(h)) * self.up(h)))
        return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


class Megatron(nn.Module):
    def __init__(self, plain: Plain, group: Any, reduces: bool = True) -> None:
        super().__init__()
        core, self.group = import_module("megatron.core"), group
        layers, self.cross_entropy = core.tensor_parallel, core.tensor_parallel.vocab_parallel_cross_entropy
        config = core.ModelParallelConfig(
            use_cpu_initialization=True, perform_initialization=False, params_dtype=plain.up.weight.dtype
        )
        common = {"config": config, "init_method": None, "tp_group": group}
        self.word_embeddings, self.norm = (
            layers.VocabParallelEmbedding(VOCABULARY, WIDTH, **common),
            plain.norm,
        )
        self.fc1 = layers.ColumnParallelLinear(
            WIDTH, 2 * INNER, bias=False, disable_grad_reduce=not reduces, **common
        )
        self.fc2 = layers.RowParallelLinear(
            INNER, WIDTH, bias=True, input_is_parallel=True, skip_bias_add=False, **common
        )
        self.output_layer = layers.ColumnParallelLinear(WIDTH, VOCABULARY, bias=False, **common)

        def own(weight: torch.Tensor, dim: int = 0) -> torch.Tensor:
            return weight.chunk(group.size(), dim)[group.rank()]

        with torch.no_grad():
            self.word_embeddings.weight.copy_(own(plain.embed.weight))
            self.fc1.weight.copy_(torch.cat([own(plain.gate.weight), own(plain.up.weight)]))
            self.fc2.weight.copy_(own(plain.down.weight, 1))
            self.fc2.bias.copy_(plain.down.bias)
            self.output_layer.weight.copy_(own(plain.head.weight))

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        gate, up = self.fc1(self.norm(x := self.word_embeddings(tokens)))[0].chunk(2, -1)
        logits = self.output_layer(x + self.fc2(F.silu(gate) * up)[0])[0]
        return self.cross_entropy(logits.float(), labels).mean()


def check(dtype: torch.dtype, reduces: bool) -> None:
    state = import_module("megatron.core.parallel_state")
    if not state.model_parallel_is_initialized():
        state.initialize_model_parallel(torch.distributed.get_world_size())
    check_model(
        Plain().to(dtype),
        lambda model, _: Megatron(model, state.get_tensor_model_parallel_group(), reduces),
        batches=[tuple(torch.randint(VOCABULARY, (2, 4, 8))) for _ in range(2)],
        micro_batches=2,
        optimizer=torch.optim.AdamW,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@globaltest
def test_the_layers(dtype: torch.dtype) -> None:
    check(dtype, reduces=True)


@globaltest
def test_a_fault() -> None:
    """`fc1` leaves out the all-reduce of its input's gradient."""
    check(torch.float32, reduces=False)
