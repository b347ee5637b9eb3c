"""Trainer: a resumed run restores the random generators only after it has collated its first batches."""

import tempfile

import torch
import transformers as tf

SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def masks(folder: str, checkpoint: str | None) -> list[list[bool]]:
    def collate(rows: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        ids = torch.stack([row["input_ids"] for row in rows])
        return {"input_ids": ids, "labels": ids.masked_fill(torch.rand(ids.shape) < 0.5, -100)}

    tf.set_seed(0)
    model, seen = tf.LlamaForCausalLM(tf.LlamaConfig(**SIZES)), []
    model.register_forward_pre_hook(
        lambda _, __, named: seen.append(named["labels"][0] < 0), with_kwargs=True
    )
    rows = [{"input_ids": ids} for ids in torch.randint(32, (64, 16))]
    arguments = tf.TrainingArguments(folder, use_cpu=True, max_steps=6, save_steps=3)
    tf.Trainer(model, arguments, collate, rows).train(checkpoint)
    return [mask.tolist() for mask in seen]


with tempfile.TemporaryDirectory() as folder:
    straight, resumed = masks(folder, None), masks(folder, f"{folder}/checkpoint-3")
steps = [step for step in (4, 5, 6) if straight[step - 1] != resumed[step - 4]]
assert not steps, f"after resuming from step 3, the steps {steps} have other masks"
