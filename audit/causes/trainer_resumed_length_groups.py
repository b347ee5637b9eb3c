"""Trainer: with `group_by_length`, a run that resumes in its second epoch gets another order of rows."""

import tempfile

import torch
import transformers as tf

SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def rows_seen(folder: str, checkpoint: str | None) -> list[int]:
    tf.set_seed(0)
    model, seen = tf.LlamaForCausalLM(tf.LlamaConfig(**SIZES)), []
    model.register_forward_pre_hook(
        lambda _, __, named: seen.extend(named["input_ids"][:, 0]), with_kwargs=True
    )
    rows = [{"input_ids": torch.full((4,), row), "labels": torch.full((4,), row)} for row in range(32)]
    arguments = tf.TrainingArguments(folder, use_cpu=True, num_train_epochs=2, save_steps=6)
    arguments.train_sampling_strategy = "group_by_length"
    tf.Trainer(model, arguments, train_dataset=rows).train(checkpoint)
    return list(map(int, seen))


with tempfile.TemporaryDirectory() as folder:
    straight, resumed = rows_seen(folder, None), rows_seen(folder, f"{folder}/checkpoint-6")
lost = set(straight[48:]) - set(resumed)
assert not lost, f"the second epoch never sees {len(lost)} of its 32 rows, and sees as many twice"
