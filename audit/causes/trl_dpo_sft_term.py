"""TRL: DPO's "sft" loss is a mean of the micro-batches' means, so tokens of short answers weigh more."""

import copy
import tempfile

import datasets
import tokenizers
import transformers as tf
import trl

words = {word: number for number, word in enumerate(["<pad>", "<eos>", *"abcdef"])}
core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<pad>"))
core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>")
config = tf.LlamaConfig(vocab_size=8, hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
rows = datasets.Dataset.from_dict(
    {"prompt": ["a", "b"], "chosen": [" c", " d e f d e f"], "rejected": [" a"] * 2}
)


def gradient_norm(accumulation: int) -> float:
    tf.set_seed(0)
    model = tf.LlamaForCausalLM(config)
    with tempfile.TemporaryDirectory() as folder:
        arguments = trl.DPOConfig(
            folder, use_cpu=True, bf16=False, max_steps=1, logging_steps=1, loss_type=["sft"]
        )
        arguments.per_device_train_batch_size = 2 // accumulation
        arguments.gradient_accumulation_steps = accumulation
        trainer = trl.DPOTrainer(
            model, copy.deepcopy(model), arguments, train_dataset=rows, processing_class=tokenizer
        )
        trainer.train()
    return trainer.state.log_history[0]["grad_norm"]


ratio = gradient_norm(2) / gradient_norm(1)
assert abs(ratio - 1) < 1e-3, f"the same rows in 2 micro-batches give {ratio:.3f} times the gradient's norm"
