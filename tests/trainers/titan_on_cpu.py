"""What torchtitan 0.3.0 needs to train on gloo with torch 2.13. Import this before its trainer."""

from types import SimpleNamespace

import torch
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention.flex_attention import create_block_mask, create_mask
from torchtitan.tools import utils


def nothing(*arguments):
    pass


# Without an accelerator it takes CUDA. Its other modules copy these two names when they are imported.
utils.device_type = "cpu"
utils.device_module = SimpleNamespace(
    current_device=lambda: 0,
    device_count=lambda: 1,
    get_device_name=lambda device: "cpu",
    get_device_properties=lambda device: SimpleNamespace(total_memory=1 << 30),
    memory_stats=lambda device: {},
    **dict.fromkeys(["empty_cache", "reset_peak_memory_stats", "set_device", "synchronize"], nothing),
)
torch.distributed.set_timeout = nothing  # only later releases of torch have it

from torchtitan.models.common import attention  # noqa: E402


def masked_attention(query, key, value, block_mask, scale, enable_gqa, **unused):
    """FlexAttention has no backward pass on the CPU."""
    rows, _, length, _ = query.shape
    mask = create_mask(block_mask.mask_mod, rows, None, length, length, query.device)
    options = {"attn_mask": mask, "scale": scale, "enable_gqa": enable_gqa}
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, **options), None


attention.FlexAttention._compiled_flex_attn = masked_attention
attention._compiled_create_block_mask = create_block_mask
_set_factor = FSDPModule.set_gradient_divide_factor


def set_factor_and_sum(module, factor):
    """A factor makes FSDP ask for PREMUL_SUM, which gloo lacks."""
    module.set_force_sum_reduction_for_comms(True)
    _set_factor(module, factor)


FSDPModule.set_gradient_divide_factor = set_factor_and_sum
