"""transformers' `Trainer`. HEAD chooses the model; with MASKS=drawn, the collator masks tokens at random."""

import torch
import transformers as tf
import words
from arguments import ARGUMENTS, train
from heads import HEADS
from settings import PRECISION, ROWS, setting

make_model, make_row = HEADS[setting("HEAD", *HEADS)]
tf.set_seed(0)
rows = [make_row() for _ in range(ROWS)]
model = make_model().to(torch.bfloat16 if PRECISION == "bf16" else torch.float32)
collator = None
if setting("MASKS", "fixed", "drawn") == "drawn":
    collator = tf.DataCollatorForLanguageModeling(words.tokenizer(), mlm_probability=0.5)
    rows = [{"input_ids": row["input_ids"].tolist()} for row in rows]
trainer = tf.Trainer(model, tf.TrainingArguments(**ARGUMENTS), data_collator=collator, train_dataset=rows)
train(trainer)
