"""TRL's trainers that do not generate. METHOD chooses the trainer and its loss."""

import copy
import random

import datasets
import peft
import transformers as tf
import trl
import words
from arguments import ARGUMENTS, train
from heads import DECODER, HEADS
from settings import IS_RAGGED, ROWS, setting

METHODS = {
    "sft": (trl.SFTTrainer, trl.SFTConfig, {}),
    "dft": (trl.SFTTrainer, trl.SFTConfig, {"loss_type": "dft"}),
    "dpo": (trl.DPOTrainer, trl.DPOConfig, {}),
    "dpo_sft": (trl.DPOTrainer, trl.DPOConfig, {"loss_type": ["sigmoid", "sft"]}),
    "dpo_synced": (trl.DPOTrainer, trl.DPOConfig, {"sync_ref_model": True, "ref_model_sync_steps": 1}),
    "kto": (trl.KTOTrainer, trl.KTOConfig, {"train_sampling_strategy": "sequential"}),
    "reward": (trl.RewardTrainer, trl.RewardConfig, {}),
}
Trainer, Config, options = METHODS[setting("METHOD", *METHODS)]


def answer() -> str:
    return words.sentence(random.randint(1, 6) if IS_RAGGED else 3)


def make_row() -> dict[str, str | bool]:
    prompt = words.sentence(3)
    if Trainer is trl.SFTTrainer:
        return {"prompt": prompt, "completion": answer()}
    if Trainer is trl.KTOTrainer:
        return {"prompt": prompt, "completion": answer(), "label": random.random() < 0.5}
    return {"prompt": prompt, "chosen": answer(), "rejected": answer()}


tf.set_seed(0)
datasets.disable_progress_bars()
rows = datasets.Dataset.from_list([make_row() for _ in range(ROWS)])
if Trainer is trl.RewardTrainer:
    model = tf.LlamaForSequenceClassification(tf.LlamaConfig(**DECODER, num_labels=1))
else:
    model = HEADS[setting("HEAD", "causal", "experts")][0]()
more = {}
if setting("ADAPTER", "none", "lora") == "lora":
    task = "SEQ_CLS" if Trainer is trl.RewardTrainer else "CAUSAL_LM"
    more["peft_config"] = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type=task)
elif Trainer in (trl.DPOTrainer, trl.KTOTrainer):
    more["ref_model"] = copy.deepcopy(model)
config = Config(**ARGUMENTS | options)
trainer = Trainer(model, args=config, train_dataset=rows, processing_class=words.tokenizer(), **more)
train(trainer)
