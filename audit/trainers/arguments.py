"""The settings as `TrainingArguments`, for transformers and TRL."""

import os
import tempfile
from typing import Any

import transformers as tf
from settings import ACCUM, CHECKPOINTS, MICRO_BATCH, PRECISION, RANKS, STEPS, setting

RECOMPUTE = setting("RECOMPUTE", "no", "yes", "reentrant")
SAMPLER = setting("SAMPLER", "random", "sequential", "group_by_length")

_scratch = tempfile.TemporaryDirectory()
ARGUMENTS: dict[str, Any] = {
    "output_dir": str(CHECKPOINTS or _scratch.name),
    "use_cpu": True,
    "ddp_backend": "gloo" if RANKS > 1 else None,
    "max_steps": STEPS,
    "learning_rate": 1e-2,
    "per_device_train_batch_size": MICRO_BATCH,
    "gradient_accumulation_steps": ACCUM,
    "bf16": PRECISION == "autocast",
    "gradient_checkpointing": RECOMPUTE != "no",
    "gradient_checkpointing_kwargs": {"use_reentrant": RECOMPUTE == "reentrant"},
    "ddp_find_unused_parameters": False,
    "label_smoothing_factor": float(os.environ.get("SMOOTHING", "0")),
    "train_sampling_strategy": SAMPLER,
    "save_strategy": "steps" if CHECKPOINTS else "no",
    "save_steps": 1,
    "report_to": [],
    "logging_steps": 1,
    "disable_tqdm": True,
}


def train(trainer: tf.Trainer) -> None:
    trainer.train(resume_from_checkpoint=bool(CHECKPOINTS and any(CHECKPOINTS.glob("checkpoint-*"))))
    trainer.accelerator.end_training()
