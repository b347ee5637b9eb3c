"""torchtitan's trainer and its debug Llama, cut to two layers: TP ranks split tensors, and FSDP the rest."""

import titan_on_cpu  # noqa: F401

# isort: split
import os
import random
import sys
from dataclasses import dataclass

import torch
from datasets import Dataset
from settings import BUG, PRECISION, SEED, STEPS, WORLD, setting
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.distributed.activation_checkpoint import FullAC, SelectiveAC
from torchtitan.hf_datasets import DatasetConfig, text_datasets
from torchtitan.models.llama3.config_registry import llama3_debugmodel
from torchtitan.tools.logging import init_logger


class Bytes(BaseTokenizer):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config, tokenizer_path):
        super().__init__()
        self.bos_id, self.eos_id = 256, 257

    def encode(self, text, **options):
        return [self.bos_id, *text.encode(), self.eos_id]

    def decode(self, tokens):
        return bytes(token for token in tokens if token < self.bos_id).decode()

    def get_vocab_size(self):
        return 258


def load_texts(path):
    draws = random.Random(SEED)
    return Dataset.from_dict({"text": [draws.randbytes(draws.randint(3, 20)).hex() for _ in range(256)]})


init_logger()
text_datasets.DATASETS["hex"] = DatasetConfig("hex", load_texts, lambda sample: sample["text"])
if BUG == "data_not_split":
    text_datasets.split_dataset_by_node = lambda dataset, rank, ranks: dataset

config = llama3_debugmodel()
del config.model_spec.model.layers[2:]
config.dump_folder, config.debug.seed = sys.argv[1], SEED
config.tokenizer, config.dataloader.dataset = Bytes.Config(), "hex"
config.parallelism.tensor_parallel_degree = min(setting("TP", 1), WORLD)
config.parallelism.spmd_backend = "partial_dtensor"  # with the default, `fully_shard` of torch 2.13 raises
training = config.training
training.steps, training.seq_len, training.local_batch_size, training.disable_cuda_graphs = STEPS, 24, 2, True
training.mixed_precision_param = "bfloat16" if PRECISION == "autocast" else "float32"
if "ACCUM" in os.environ:  # the audit's settings, with 4 rows in each step
    parallelism, axis = config.parallelism, setting("AXIS", "data_parallel_shard")
    setattr(parallelism, f"{axis}_degree", WORLD)
    parallelism.pipeline_parallel_schedule, training.global_batch_size = "1F1B", 4
    training.local_batch_size = 4 // setting("ACCUM", 1) // (WORLD if axis.startswith("data") else 1)
    recompute = {"selective": SelectiveAC.Config(), "full": FullAC.Config(), "no": None}
    config.activation_checkpoint = recompute[setting("RECOMPUTE", "selective")]

trainer = config.build()
if BUG == "divided_by_ranks":  # the loss is already divided by the tokens of all ranks
    for module in trainer.model_parts[0].modules():
        if isinstance(module, torch.distributed.fsdp.FSDPModule):
            module.set_gradient_divide_factor(WORLD)
trainer.train()
trainer.close()
torch.distributed.destroy_process_group()
