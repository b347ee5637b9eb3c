"""Give back the memory of large tensors as soon as they are out of use."""

import gc

_MANY = 1 << 21  # elements


def reclaim(elements: int) -> None:
    """After work on so many `elements`. The collector counts objects rather than bytes, and so comes late."""
    if elements > _MANY:
        gc.collect()
