"""Trainer: any label smoothing replaces the model's loss, and so drops the router's auxiliary loss."""

import tempfile

import torch
import transformers as tf

SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def loss(smoothing: float) -> float:
    tf.set_seed(0)
    config = tf.MixtralConfig(**SIZES, num_key_value_heads=2)
    config.output_router_logits, config.router_aux_loss_coef = True, 1.0
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (8, 8))]
    with tempfile.TemporaryDirectory() as folder:
        arguments = tf.TrainingArguments(folder, use_cpu=True, max_steps=1, save_strategy="no")
        arguments.label_smoothing_factor = smoothing
        return tf.Trainer(tf.MixtralForCausalLM(config), arguments, train_dataset=rows).train().training_loss


plain, smoothed = loss(0.0), loss(1e-9)
assert abs(smoothed - plain) < 1e-3, (
    f"a smoothing of 1e-9 changes the loss from {plain:.3f} to {smoothed:.3f}"
)
