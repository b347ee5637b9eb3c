"""transformers: under reentrant gradient checkpointing, the router's auxiliary loss has no gradient."""

import torch
import transformers as tf

SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def gradient(coefficient: float, is_recomputed: bool) -> torch.Tensor:
    tf.set_seed(0)
    config = tf.MixtralConfig(**SIZES, num_key_value_heads=2)
    config.output_router_logits, config.router_aux_loss_coef = True, coefficient
    model, ids = tf.MixtralForCausalLM(config), torch.randint(32, (2, 8))
    if is_recomputed:
        model.gradient_checkpointing_enable({"use_reentrant": True})
    model(ids, labels=ids, use_cache=False).loss.backward()
    return model.model.layers[0].mlp.gate.weight.grad


plain, recomputed = ((gradient(1.0, own) - gradient(0.0, own)).norm() for own in (False, True))
assert abs(recomputed / plain - 1) < 1e-3, (
    f"its gradient has the norm {recomputed:.3g} instead of {plain:.3g}"
)
