"""TRL with LoRA on a made-up language. METHOD is sft or dpo. PER_DEVICE fixes the batch of each rank."""

import random
import string
import sys

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from settings import BUG, PRECISION, SEED, STEPS, WORLD, setting
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed

METHOD, ACCUM = setting("METHOD", "sft"), setting("ACCUM", 2)
WORDS = ["[pad]", "[end]", *string.ascii_lowercase]


def build_tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[pad]"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[pad]", eos_token="[end]")


def build_dataset():
    draws = random.Random(SEED)

    def sentence():
        return " ".join(draws.choices(string.ascii_lowercase, k=draws.randint(1, 14))) + " "

    columns = ["prompt", "completion"] if METHOD == "sft" else ["prompt", "chosen", "rejected"]
    return Dataset.from_dict({column: [sentence() for _ in range(64)] for column in columns})


class OwnLossTrainer(trl.SFTTrainer if METHOD == "sft" else trl.DPOTrainer):
    def compute_loss(self, model, inputs, **options):
        return super().compute_loss(self.model if BUG == "bypassed_wrapper" else model, inputs, **options)


set_seed(SEED)
sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
model = LlamaForCausalLM(
    LlamaConfig(vocab_size=len(WORDS), **sizes, pad_token_id=0, bos_token_id=None, eos_token_id=1)
)
options = (trl.SFTConfig if METHOD == "sft" else trl.DPOConfig)(
    output_dir=sys.argv[1],
    seed=SEED,
    max_steps=STEPS,
    learning_rate=0.02,
    per_device_train_batch_size=setting("PER_DEVICE", 8 // WORLD // ACCUM),
    gradient_accumulation_steps=ACCUM,
    average_tokens_across_devices=BUG != "tokens_counted_by_rank",
    bf16=PRECISION == "autocast",
    save_strategy="no",
    logging_steps=1,
    use_cpu=True,
    ddp_backend="gloo" if WORLD > 1 else None,
    report_to="none",
    disable_tqdm=True,
)
trainer = OwnLossTrainer(
    model.to(torch.bfloat16 if PRECISION == "bfloat16" else torch.float32),
    args=options,
    train_dataset=build_dataset(),
    processing_class=build_tokenizer(),
    peft_config=LoraConfig(
        task_type="CAUSAL_LM", r=2, target_modules="all-linear", lora_dropout=setting("DROPOUT", 0.05)
    ),
)
trainer.train()
trainer.accelerator.end_training()
