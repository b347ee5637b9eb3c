"""transformers' Trainer. HEAD picks the model. PER_DEVICE fixes the batch of each rank."""

import argparse

import transformers
from common import (
    BATCH,
    BUG,
    DTYPE,
    IGNORED,
    PRECISION,
    SEED,
    STEPS,
    VOCAB,
    WORLD,
    finish,
    setting,
    token_batch,
)

HEAD, ACCUM = setting("HEAD", "causal"), setting("ACCUM", 2)
parser = argparse.ArgumentParser()
parser.add_argument("--out", required=True)
parser.add_argument("--resume", action="store_true")
arguments = parser.parse_args()


def build_model():
    sizes = {"vocab_size": VOCAB, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}
    if HEAD == "seq2seq":
        config = transformers.T5Config(**sizes, d_model=16, d_kv=8, d_ff=24, num_decoder_layers=1)
        config.decoder_start_token_id, config.dropout_rate = 0, 0.0
        return transformers.T5ForConditionalGeneration(config)
    sizes |= {"hidden_size": 16, "intermediate_size": 24}
    if HEAD == "masked":
        config = transformers.BertConfig(**sizes, hidden_dropout_prob=setting("DROPOUT", 0.1))
        config.attention_probs_dropout_prob = config.hidden_dropout_prob
        return transformers.BertForMaskedLM(config)
    config = transformers.LlamaConfig(**sizes, num_labels=4, use_cache=False)
    if HEAD == "classifier":
        return transformers.LlamaForSequenceClassification(config)
    return transformers.LlamaForCausalLM(config)


def build_rows(batches):
    rows = []
    for batch in batches:
        for tokens, labels in zip(*token_batch(batch, ragged=HEAD == "causal"), strict=True):
            labels[0] = IGNORED
            rows.append({"input_ids": tokens, "labels": tokens[0] % 4 if HEAD == "classifier" else labels})
    return rows


class OwnLossTrainer(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        if BUG == "token_count_dropped":
            num_items_in_batch = None
        if BUG == "bypassed_wrapper":
            model = self.model
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)


transformers.set_seed(SEED)
options = transformers.TrainingArguments(
    output_dir=arguments.out,
    seed=SEED,
    max_steps=STEPS,
    learning_rate=0.01,
    per_device_train_batch_size=setting("PER_DEVICE", BATCH // WORLD // ACCUM),
    gradient_accumulation_steps=ACCUM,
    average_tokens_across_devices=BUG != "tokens_counted_by_rank",
    gradient_checkpointing=bool(setting("RECOMPUTE", 0)),
    ignore_data_skip=BUG == "data_not_skipped",
    bf16=PRECISION == "autocast",
    eval_strategy="steps",
    eval_steps=2,
    save_steps=2,
    logging_steps=1,
    use_cpu=True,
    ddp_backend="gloo" if WORLD > 1 else None,
    report_to="none",
    disable_tqdm=True,
)
trainer = (OwnLossTrainer if BUG else transformers.Trainer)(
    build_model().to(DTYPE), options, train_dataset=build_rows(range(6)), eval_dataset=build_rows([99])
)
trainer.train(resume_from_checkpoint=arguments.resume)
finish()
