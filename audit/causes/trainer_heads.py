"""Trainer: a head that ignores `num_items_in_batch` gets a gradient that grows with the accumulation."""

import tempfile

import torch
import transformers as tf

SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def gradient_norm(accumulation: int) -> float:
    tf.set_seed(0)
    config = tf.LlamaConfig(**SIZES, pad_token_id=0)
    rows = [{"input_ids": torch.randint(1, 32, (8,)), "labels": row % 2} for row in range(8)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = tf.TrainingArguments(
            folder, use_cpu=True, max_steps=1, logging_steps=1, save_strategy="no"
        )
        arguments.per_device_train_batch_size = 8 // accumulation
        arguments.gradient_accumulation_steps = accumulation
        trainer = tf.Trainer(tf.LlamaForSequenceClassification(config), arguments, train_dataset=rows)
        trainer.train()
    return trainer.state.log_history[0]["grad_norm"]


ratio = gradient_norm(4) / gradient_norm(1)
assert abs(ratio - 1) < 1e-3, f"the same rows in 4 micro-batches give {ratio:.3f} times the gradient"
