"""Functions for repro scripts on both Paddle and OneFlow. Scripts copy them, so they need only torch."""

import functools
import itertools
from typing import Any

import torch
import torch.distributed as dist

GROUPS: dict[tuple[int, ...], Any] = {}  # by their ranks; a script gets its own from `IMPORTS`


def coordinate(ranks: Any, rank: int) -> list[int]:
    """`ranks` is the mesh, as nested lists or an array."""
    return (torch.tensor(ranks) == rank).nonzero()[0].tolist()


def term_at(ranks: Any, partial: list[bool], rank: int) -> int:
    """Which of a layout's terms a rank holds, given which of the mesh's axes are partial."""
    sizes = itertools.compress(torch.tensor(ranks).shape, partial)
    holders = list(itertools.product(*map(range, sizes)))
    return holders.index(tuple(itertools.compress(coordinate(ranks, rank), partial)))


def summed(local: torch.Tensor, shape: Any, dtype: torch.dtype, ranks: Any, term: Any, shard: Any) -> Any:
    """The sum of all ranks' terms. A rank holds `shard(whole, rank)` of term number `term(rank)`."""
    members = tuple(torch.tensor(ranks).flatten().tolist())
    held: list[Any] = [None] * len(members)
    dist.all_gather_object(held, (dist.get_rank(), local), GROUPS[members])
    terms: dict[int, torch.Tensor] = {}
    for rank, part in sorted(held, key=lambda each: each[0] == dist.get_rank()):
        due = shard(terms.setdefault(term(rank), torch.zeros(list(shape), dtype=dtype)), rank)
        assert part.shape == due.shape, f"rank {rank}: expected local {due.shape}, actual {part.shape}"
        assert part.dtype == dtype, f"rank {rank}: expected local dtype {dtype}, actual {part.dtype}"
        due.copy_(part)
    return functools.reduce(torch.add, terms.values())


def mapped(function: Any, result: Any) -> Any:
    """Apply `function` to each thing in nested dicts, lists and tuples."""
    if isinstance(result, dict):
        return {name: mapped(function, each) for name, each in result.items()}
    if isinstance(result, list | tuple) and not isinstance(result, torch.Size):
        return (tuple if isinstance(result, tuple) else list)(mapped(function, each) for each in result)
    return function(result)


def check_shard(actual: torch.Tensor, expected: torch.Tensor) -> None:
    """`gather` has checked each rank's local shape."""


def check_replicas(actual: torch.Tensor) -> None:
    for group in GROUPS.values():
        texts = [str(actual.tolist())] * dist.get_world_size(group)
        dist.all_gather_object(texts, texts[0], group)
        assert len(set(texts)) == 1, f"the ranks' replicas differ: expected {texts[0]} on all, actual {texts}"


def with_seeds(tensors: Any, gradients: Any) -> list[tuple[Any, Any]]:
    """The arguments of `torch.autograd.backward`, as pairs of a root and its gradient."""
    roots = list(tensors) if isinstance(tensors, list | tuple) else [tensors]
    seeds = list(gradients) if isinstance(gradients, list | tuple) else [gradients] * len(roots)
    return list(zip(roots, seeds, strict=True))


def ints(*given: Any) -> list[int]:
    """torch takes sizes and dimensions one by one, or as one sequence."""
    return list(given[0] if given and isinstance(given[0], list | tuple) else given)
