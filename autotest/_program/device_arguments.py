"""The arguments of torch's functions that a target on a device cannot take as the reference does."""

from collections.abc import Callable
from typing import Any

import torch

from autotest._program.steps import Call, Var

Arguments = tuple[Any, dict[str, Any]]

# Each takes sizes as its second argument, and wants them on the CPU wherever its data is.
_TAKES_SIZES = {
    "tensor_split": "tensor_indices_or_sections",
    "_pack_padded_sequence": "lengths",
    **dict.fromkeys(("_pad_packed_sequence", "lstm", "gru", "rnn_tanh", "rnn_relu"), "batch_sizes"),
}


def for_device(step: Call, arguments: Arguments) -> Arguments:
    """The target's arguments, with sizes back on the CPU, and with the device's generators for the CPU's."""

    def on_device(generator: torch.Generator) -> torch.Generator:
        seed = generator.initial_seed()  # each draw of the target has just been given one
        return torch.Generator(step.placement.type).manual_seed(seed)

    return replaced(step, arguments, lambda sizes: sizes.cpu(), on_device)


def replaced(
    step: Call, arguments: Arguments, for_sizes: Callable[[Any], Any], for_generator: Callable[[Any], Any]
) -> Arguments:
    """The arguments, or the variables that stand for them, with the two functions applied where they fit."""
    if step.placement.type == "cpu" or step.op.custom or step.counterpart:
        return arguments
    (args, kwargs), places = arguments, _places_of_sizes(step)

    def converted(place: int | str, argument: Any) -> Any:
        if place in places and isinstance(argument, torch.Tensor | Var):
            return for_sizes(argument)
        return for_generator(argument) if isinstance(argument, torch.Generator) else argument

    return (
        tuple(converted(position, argument) for position, argument in enumerate(args)),
        {keyword: converted(keyword, argument) for keyword, argument in kwargs.items()},
    )


def _places_of_sizes(step: Call) -> tuple[int | str, ...]:
    keyword = _TAKES_SIZES.get(step.op.name.rpartition(".")[2])
    is_unpacked = keyword == "batch_sizes" and len(step.args) > 3 and isinstance(step.args[3], bool)
    return () if keyword is None or is_unpacked else (1, keyword)  # an unpacked input has its state there
