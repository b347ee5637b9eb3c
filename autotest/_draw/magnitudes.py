"""Large and tiny values, for a tensor whose test names no range.

Floats are scaled by a power of two, which keeps their ties and the exact terms of a partial layout.
"""

import torch

from autotest._draw.aims import HUGE, LARGE, MAGNITUDES, MINUTE, ORDINARY, TINY
from autotest._draw.choices import Choices, Kind

# Huge values are past the range of float16, and minute ones are below the usual epsilons, such as 1e-8.
# Their fourth powers still fit float32.
_EXPONENTS = {LARGE: 14, HUGE: 17, TINY: -13, MINUTE: -28}
_EXPONENTS_OF_FLOAT16 = {LARGE: 13, HUGE: 13, TINY: -7, MINUTE: -10}
# Integers may become sizes or counts, so they stay small enough to allocate.
_EXPONENTS_OF_INTEGERS = {LARGE: 11, HUGE: 14}


def draw_scale(choices: Choices, name: str, dtype: torch.dtype, aimed: int) -> float:
    """The factor for the named tensor's ordinary values. `aimed` is the magnitude that the case asks for."""
    if dtype.itemsize == 1:
        return 1
    magnitude = choices.pick(f"{name}.magnitude", Kind.SPECIAL, MAGNITUDES, lambda: aimed)
    if dtype is torch.float16:
        exponents = _EXPONENTS_OF_FLOAT16
    elif dtype.is_floating_point or dtype.is_complex:
        exponents = _EXPONENTS
    else:
        exponents = _EXPONENTS_OF_INTEGERS
    return 2.0 ** exponents.get(magnitude, 0)


def magnitude_of_gradients(choices: Choices) -> int:
    """Output gradients are huge or minute if an input is, and otherwise ordinary."""
    drawn = (magnitude for name, magnitude in choices.made.items() if name.endswith(".magnitude"))
    return next((magnitude for magnitude in drawn if magnitude in (HUGE, MINUTE)), ORDINARY)
