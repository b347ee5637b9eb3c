"""Trainer: the router's auxiliary loss is added whole for each micro-batch."""

import tempfile

import torch
import transformers as tf

SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def loss(accumulation: int, coefficient: float) -> float:
    tf.set_seed(0)
    config = tf.MixtralConfig(**SIZES, num_key_value_heads=2)
    config.output_router_logits, config.router_aux_loss_coef = True, coefficient
    ids = torch.randint(32, (8,))
    rows = [{"input_ids": ids, "labels": ids}] * 8  # so that each micro-batch has the same balance
    with tempfile.TemporaryDirectory() as folder:
        arguments = tf.TrainingArguments(folder, use_cpu=True, max_steps=1, save_strategy="no")
        arguments.per_device_train_batch_size = 8 // accumulation
        arguments.gradient_accumulation_steps = accumulation
        return tf.Trainer(tf.MixtralForCausalLM(config), arguments, train_dataset=rows).train().training_loss


ratio = (loss(4, 1.0) - loss(4, 0.0)) / (loss(1, 1.0) - loss(1, 0.0))
assert abs(ratio - 1) < 1e-3, f"the same rows in 4 micro-batches give {ratio:.3f} times the auxiliary loss"
