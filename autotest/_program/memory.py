"""Give back the memory of large tensors as soon as they are out of use."""

import gc

_MANY = 1 << 21  # elements


def reclaim(elements: int) -> None:
    """Collect garbage after work on many `elements`. Python counts objects, not bytes, and so comes late."""
    if elements > _MANY:
        gc.collect()
