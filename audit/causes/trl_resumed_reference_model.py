"""TRL: with `sync_ref_model`, DPO's reference model moves but is not saved, so a resume loses it."""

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
rows = datasets.Dataset.from_dict({"prompt": ["a"] * 8, "chosen": [" b c"] * 8, "rejected": [" d e"] * 8})


def last_loss(folder: str, checkpoint: str | None) -> float:
    tf.set_seed(0)
    model = tf.LlamaForCausalLM(config)
    arguments = trl.DPOConfig(folder, use_cpu=True, bf16=False, max_steps=4, save_steps=3, logging_steps=1)
    arguments.learning_rate, arguments.sync_ref_model, arguments.ref_model_sync_steps = 0.05, True, 1
    trainer = trl.DPOTrainer(
        model, copy.deepcopy(model), arguments, train_dataset=rows, processing_class=tokenizer
    )
    trainer.train(checkpoint)
    return trainer.state.log_history[3]["loss"]


with tempfile.TemporaryDirectory() as folder:
    straight, resumed = last_loss(folder, None), last_loss(folder, f"{folder}/checkpoint-3")
assert abs(resumed - straight) < 1e-4, f"the loss of step 4 is {resumed:.4f} instead of {straight:.4f}"
