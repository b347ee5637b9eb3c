"""Calls that must raise, for ops whose `OpInfo` has none."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from autotest._core.objects.tree import map_leaves
from autotest._core.world import world

# The arguments, the keywords, the error's type, and a pattern in its message.
WrongCall = tuple[tuple[Any, ...], dict[str, Any], type[Exception], str]


def _repeat_interleave() -> Iterator[WrongCall]:
    """The message has both sizes. A target that checks its shards would give each rank's own."""
    for repeats, rows in ((2, 4), (4, 2), (3, 5), (2, 1), (6, 4)):
        for keywords, size in (({"dim": 0}, rows), ({}, rows * 4)):
            sizes = re.escape(f"repeats.size(0) = {repeats} and input.size(0) = {size}") + r"\b"
            if repeats != size:
                arguments = torch.arange(rows * 4.0).view(rows, 4), torch.arange(1, repeats + 1)
                yield arguments, keywords, RuntimeError, sizes
    yield (torch.ones(2), torch.tensor([1, -2])), {}, RuntimeError, "repeats can not be negative"


EXTRA_ERROR_INPUTS: dict[str, Callable[[], Iterator[WrongCall]]] = {"repeat_interleave": _repeat_interleave}


def has_error_inputs(info: Any) -> bool:
    return bool(getattr(info, "error_inputs_func", None)) or info.name in EXTRA_ERROR_INPUTS


def _on_cpu(leaf: Any) -> Any:
    return leaf.cpu() if isinstance(leaf, torch.Tensor) else leaf


def error_inputs(info: Any) -> Iterator[WrongCall]:
    """Those for the run's device, where torch leaves out the calls that would break it by an assert."""
    for case in info.error_inputs(world.device) if getattr(info, "error_inputs_func", None) else ():
        sample = case.sample_input
        call = (sample.input, *sample.args), dict(sample.kwargs)
        args, kwargs = call if world.device == "cpu" else map_leaves(_on_cpu, call)
        yield args, kwargs, case.error_type, case.error_regex
    yield from EXTRA_ERROR_INPUTS.get(info.name, tuple)()
