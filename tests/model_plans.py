"""Small models of real architectures, and right plans for them. `transformers` loads on first use."""

import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


def llama(tied=False):
    from transformers import LlamaConfig, LlamaForCausalLM

    options = {"intermediate_size": 64, "num_key_value_heads": 2, "tie_word_embeddings": tied}
    return LlamaForCausalLM(LlamaConfig(**SIZES, **options, use_cache=False))


def phi(tied=False):
    """Unlike Llama it has biases, layer norms, and attention beside the MLP."""
    from transformers import PhiConfig, PhiForCausalLM

    return PhiForCausalLM(PhiConfig(**SIZES, intermediate_size=64, tie_word_embeddings=tied, use_cache=False))


ARCHITECTURES = {"llama": llama, "phi": phi}
COLUMNS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "fc1")
ROWS = ("o_proj", "dense", "down_proj", "fc2")


def tokens():
    ids = torch.randint(SIZES["vocab_size"], (4, 8))
    return {"input_ids": ids, "labels": ids}


def tensor_parallel(model, mesh):
    styles = dict.fromkeys(COLUMNS, ColwiseParallel) | dict.fromkeys(ROWS, RowwiseParallel)
    names = {name: name.rpartition(".")[2] for name, _ in model.named_modules()}
    parallelize_module(model, mesh, {name: styles[last]() for name, last in names.items() if last in styles})


def fsdp(model, mesh):
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
