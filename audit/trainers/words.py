"""A tokenizer of 32 words, so that nothing has to be downloaded."""

import random

import tokenizers
import transformers as tf

WORDS = ["<pad>", "<bos>", "<eos>", "<mask>", *(f"w{number}" for number in range(28))]


def tokenizer() -> tf.PreTrainedTokenizerFast:
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<mask>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eos>", "mask_token": "<mask>"}
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, **special)


def sentence(length: int) -> str:
    return "".join(f" {word}" for word in random.choices(WORDS[4:], k=length))
