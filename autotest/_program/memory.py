"""Give back the memory of large tensors as soon as they are out of use."""

import ctypes
import gc
import sys

_MANY = 1 << 21  # elements


def reclaim(elements: int) -> None:
    """Collect garbage after work on many `elements`. Python counts objects, not bytes, and so comes late."""
    if elements > _MANY:
        gc.collect()


def trim_heap(elements: int) -> None:
    """The C library keeps the pages of many small freed tensors, and maps new ones for a large tensor."""
    if elements > _MANY and sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
