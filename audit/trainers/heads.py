"""A tiny transformers model for each kind of head, with a maker of its rows."""

from collections.abc import Callable
from typing import Any

import torch
import transformers as tf
from settings import DROPOUT, IS_RAGGED

Row = dict[str, torch.Tensor]
VOCABULARY, LENGTH = 32, 8
SIZES: dict[str, Any] = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXT = SIZES | {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2, "use_cache": False, "attention_dropout": DROPOUT}
ENCODER = TEXT | {"hidden_dropout_prob": DROPOUT, "attention_probs_dropout_prob": DROPOUT}
VISION = SIZES | {"image_size": 8, "patch_size": 4}


def tokens() -> torch.Tensor:
    return torch.randint(4, VOCABULARY, (LENGTH,))


def with_prompt(labels: torch.Tensor) -> torch.Tensor:
    prompt = int(torch.randint(1, LENGTH - 1, ())) if IS_RAGGED else 3
    return labels.masked_fill(torch.arange(LENGTH) < prompt, -100)


def text_row() -> Row:
    ids = tokens()
    return {"input_ids": ids, "labels": with_prompt(ids)}


def class_row() -> Row:
    return {"input_ids": tokens(), "labels": torch.randint(3, ())}


def span_row() -> Row:
    start, end = torch.randint(LENGTH, (2,)).sort().values
    return {"input_ids": tokens(), "start_positions": start, "end_positions": end}


def image_row() -> Row:
    return {"pixel_values": torch.randn(3, 8, 8), "labels": torch.randint(3, ())}


def caption_row() -> Row:
    ids = tokens().index_fill(0, torch.tensor(0), 3)  # the image's one token
    return {"input_ids": ids, "labels": with_prompt(ids), "pixel_values": torch.randn(3, 4, 4)}


def llava() -> tf.PreTrainedModel:
    vision = tf.CLIPVisionConfig(**VISION | {"image_size": 4})
    config = tf.LlavaConfig(
        vision_config=vision,
        text_config=tf.LlamaConfig(**DECODER),
        image_token_index=3,
        vision_feature_layer=-1,
    )
    model = tf.LlavaForConditionalGeneration(config)
    model.model.vision_tower.requires_grad_(False)
    return model


def mixtral() -> tf.PreTrainedModel:
    experts = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.02}
    return tf.MixtralForCausalLM(tf.MixtralConfig(**DECODER, **experts))


def t5() -> tf.PreTrainedModel:
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = tf.T5Config(vocab_size=VOCABULARY, dropout_rate=DROPOUT, decoder_start_token_id=0, **sizes)
    return tf.T5ForConditionalGeneration(config)


def ctc() -> tf.PreTrainedModel:
    convolution = {"conv_dim": (8,), "conv_stride": (4,), "conv_kernel": (4,), "num_conv_pos_embeddings": 4}
    dropouts = ("hidden_dropout", "activation_dropout", "attention_dropout", "final_dropout")
    quiet = dict.fromkeys(dropouts, DROPOUT) | {"layerdrop": 0.0, "mask_time_prob": 0.0}
    return tf.Wav2Vec2ForCTC(
        tf.Wav2Vec2Config(**TEXT, **convolution, **quiet, num_conv_pos_embedding_groups=2)
    )


HEADS: dict[str, tuple[Callable[[], tf.PreTrainedModel], Callable[[], Row]]] = {
    "causal": (lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**DECODER)), text_row),
    "experts": (mixtral, text_row),
    "image_text": (llava, caption_row),
    "masked": (lambda: tf.BertForMaskedLM(tf.BertConfig(**ENCODER)), text_row),
    "seq2seq": (t5, lambda: text_row() | {"decoder_input_ids": tokens()}),
    "sequence": (
        lambda: tf.LlamaForSequenceClassification(tf.LlamaConfig(**DECODER, num_labels=3)),
        class_row,
    ),
    "regression": (
        lambda: tf.ViTForImageClassification(tf.ViTConfig(**VISION, num_labels=1)),
        lambda: image_row() | {"labels": torch.randn(())},
    ),
    "token": (
        lambda: tf.BertForTokenClassification(tf.BertConfig(**ENCODER, num_labels=3)),
        lambda: {"input_ids": tokens(), "labels": with_prompt(torch.randint(3, (LENGTH,)))},
    ),
    "span": (lambda: tf.BertForQuestionAnswering(tf.BertConfig(**ENCODER)), span_row),
    "choice": (
        lambda: tf.BertForMultipleChoice(tf.BertConfig(**ENCODER)),
        lambda: class_row() | {"input_ids": torch.stack([tokens() for _ in range(3)])},
    ),
    "image": (lambda: tf.ViTForImageClassification(tf.ViTConfig(**VISION, num_labels=3)), image_row),
    "ctc": (ctc, lambda: {"input_values": torch.randn(96), "labels": with_prompt(tokens()).flip(0)}),
}
