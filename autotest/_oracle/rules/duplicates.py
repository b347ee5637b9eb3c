"""Writes through indices. Where several hit one place, any one of them may stay.

A `writes` function gives the tensor that is written from, and for each write the flat position in the result
and the one in that tensor. It gives None if the call leaves nothing open.
"""

import math
from typing import Any

import torch

from autotest._oracle.rules.elements import alike, numbered


def scatter_writes(result: Any, input: Any, dim: int, index: Any, src: Any = None, **options: Any) -> Any:
    if not torch.is_tensor(src) or options.get("reduce") or not index.numel():
        return None
    used = torch.atleast_1d(numbered(src))[tuple(slice(size) for size in index.shape)]
    return src, numbered(result).gather(dim, index), used


def index_copy_writes(result: Any, input: Any, dim: int, index: Any, source: Any) -> Any:
    return source, torch.atleast_1d(numbered(result)).index_select(dim, index), numbered(source)


def put_writes(result: Any, input: Any, index: Any, source: Any, accumulate: bool = False) -> Any:
    return None if accumulate else (source, numbered(result).take(index), numbered(source))


def setitem_writes(result: Any, input: Any, index: Any, values: Any) -> Any:
    if not torch.is_tensor(values):
        return None
    places = numbered(result)[index]
    return values, places, torch.broadcast_tensors(numbered(values), places)[0]


def index_put_writes(result: Any, input: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
    index = tuple(slice(None) if each is None else each for each in indices)
    return None if accumulate else setitem_writes(result, input, index, values)


def unpool_writes(ndim: int, result: Any, input: Any, indices: Any, *_: Any, **__: Any) -> Any:
    planes = torch.arange(math.prod(input.shape[:-ndim])).view(*input.shape[:-ndim], *[1] * ndim)
    return input, indices + planes * math.prod(result.shape[-ndim:]), numbered(input)


def nearest_write(writes: Any, actual: Any, expected: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    if (found := writes(expected, *args, **kwargs)) is None:
        return expected
    source, places, origins = (each.reshape(-1) for each in found)
    values, got = source[origins].to(expected.dtype), actual.reshape(-1)[places]
    gaps = (values.to(torch.complex128) - got).abs().nan_to_num(nan=math.inf).clamp(min=1e-300)
    order = gaps.masked_fill(alike(values, got), 0).argsort(stable=True)
    order = order[places[order].argsort(stable=True)]
    counts = places[order].unique_consecutive(return_counts=True)[1]
    winners = order[(counts.cumsum(0) - counts)[counts > 1]]
    return expected.reshape(-1).index_put((places[winners],), values[winners]).view(expected.shape)


def write_gradient(
    writes: Any, actual: Any, expected: Any, source: Any, result: Any, *args: Any, **kwargs: Any
) -> torch.Tensor:
    """torch hands a place's gradient to every write. The true one, zero for those that lost, is right too."""
    found = writes(result, *args, **kwargs)
    if found is None or found[0] is not source:
        return expected
    places, origins = (each.reshape(-1) for each in found[1:])
    stayed = alike(source.reshape(-1)[origins], result.reshape(-1)[places])
    served = torch.zeros(result.numel(), dtype=torch.bool)
    served[places[stayed & (actual.reshape(-1)[origins] != 0)]] = True
    due = torch.zeros(source.numel(), dtype=torch.bool)
    due[origins[stayed & ~served[places]]] = True
    contested = torch.zeros_like(due)
    contested[origins[places.bincount()[places] > 1]] = True
    return expected.masked_fill((contested & ~due).view(source.shape) & (actual == 0), 0)
