"""Trainer: label smoothing shifts the labels only for a list of class names, which lacks LLaVA's."""

import tempfile

import torch
import transformers as tf

tf.set_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
text, vision = tf.LlamaConfig(vocab_size=32, **sizes), tf.CLIPVisionConfig(**sizes)
model = tf.LlavaForConditionalGeneration(tf.LlavaConfig(vision_config=vision, text_config=text))
ids = torch.randint(32, (2, 8))
with tempfile.TemporaryDirectory() as folder:
    trainer = tf.Trainer(model, tf.TrainingArguments(folder, use_cpu=True, label_smoothing_factor=1e-9))
    smoothed = trainer.compute_loss(model, {"input_ids": ids, "labels": ids})
plain = model(ids, labels=ids)
copying = torch.nn.functional.cross_entropy(plain.logits.flatten(0, 1), ids.flatten())
assert abs(smoothed - plain.loss) < 1e-4, (
    f"the loss is {smoothed:.4f} instead of {plain.loss:.4f}; that of copying the input is {copying:.4f}"
)
