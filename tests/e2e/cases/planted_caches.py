"""Faults in Llama's generation, for `autotest models --import`. A config's `fault` switches one on."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaForCausalLM, LlamaModel

attend, run_layers = LlamaAttention.forward, LlamaModel.forward
cache_shape = LlamaForCausalLM._get_static_cache_init_shape


def fault_of(module):
    """One that begins with "shared" is in the plain model too, and any other only on rank 1."""
    fault = getattr(module.config, "fault", "")
    is_parallel = any(isinstance(weight, DTensor) for weight in module.parameters())
    if fault.startswith("shared ") or (is_parallel and dist.get_rank() == 1):
        return fault.removeprefix("shared ")
    return ""


def faulty_attention(self, hidden_states, *args, cache=None, **kwargs):
    if cache is not None and self.layer_idx == 1 and cache.get_seq_length(1) == 12:
        layer = cache.layers[1]
        if fault_of(self) == "stale":
            layer.values = torch.cat([layer.values[:, :, :-1], layer.values[:, :, -2:-1]], 2)
        if fault_of(self) == "shifted":
            layer.keys = layer.keys.roll(1, 2)
    return attend(self, hidden_states, *args, cache=cache, **kwargs)


def faulty_positions(self, *args, position_ids=None, **kwargs):
    """While decoding, they count the padding too."""
    if fault_of(self) == "positions" and position_ids is not None and position_ids.shape[1] == 1:
        position_ids = position_ids.amax().expand_as(position_ids)
    return run_layers(self, *args, position_ids=position_ids, **kwargs)


def all_heads(self):
    heads, size = cache_shape(self)
    return self.config.num_key_value_heads if fault_of(self) == "all heads" else heads, size


LlamaAttention.forward, LlamaModel.forward = faulty_attention, faulty_positions
LlamaForCausalLM._get_static_cache_init_shape = all_heads
