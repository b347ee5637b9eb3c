"""Move tensors between rank 0 and the others, without the process group that is under test."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from autotest._oracle.evidence.trace import memory_of
from autotest._ranks.link import Level, Link

T = TypeVar("T")
Large = list[torch.Tensor]  # the tensors whose elements are too many for JSON, and travel after it


def gather(
    link: Link,
    level: Level,
    tag: str,
    own: T,
    encode: Callable[[T, Large], Any],
    decode: Callable[[Any, Large], T],
) -> dict[int, T]:
    """Bring each rank's `own` to rank 0, which gets them by rank. The others get an empty dict."""
    large: Large = []
    replies = link.exchange(level, tag, link.rank and encode(own, large), to=0)
    for tensor in large:
        link.send_bulk(0, memory_of(tensor))
    gathered = {} if link.rank else {0: own}
    for rank in () if link.rank else range(1, link.size):
        gathered[rank] = decode(replies.pop(rank), large := [])
        for tensor in large:
            link.receive_bulk(rank, memory_of(tensor))
    return gathered


def take_from_rank_0(link: Link, tensor: torch.Tensor) -> None:
    """Overwrite the tensor with rank 0's. An exchange must have shown that their shapes and dtypes agree."""
    for rank in () if link.rank else range(1, link.size):
        link.send_bulk(rank, memory_of(tensor))
    if link.rank:
        link.receive_bulk(0, memory_of(room := torch.empty(tensor.shape, dtype=tensor.dtype)))
        tensor.data.copy_(room)
