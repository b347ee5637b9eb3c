"""Make calls from an op's schema alone, for an op that no sample reaches."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from autotest._catalog.overloads import parameters_of
from autotest._core.objects.tree import leaves_of_type, map_leaves
from autotest._explore.rules.fitting import arranged, those_that_run, type_of
from autotest._explore.rules.harvest import ValidCall
from autotest._explore.samples import Range
from autotest._oracle.evidence.trace import raw_bytes
from autotest._program.replay import shard
from autotest.placement import Layout

_SIZE = 4  # of every dimension, so that any two fit together; the sweep varies them later
_NDIMS = (2, 1, 3, 4, 0)
_MOST_TRIES, _MOST_CALLS = 700, 12
_BY_NAME: dict[str, torch.dtype] = {
    r".*(index|indices|ids?|idx|labels?|tokens?|positions?)": torch.int64,
    r".*mask|condition": torch.bool,
}
_SCALARS = r"found_inf|inv_scale"
Offered = Callable[[ValidCall], list[list[Layout]]]


def _numbers(parameter: Any) -> list[Any]:
    """Values to try for a parameter that is no tensor."""
    kind, is_dim = type_of(parameter), bool(re.search("dim|axis|axes", parameter.name))
    options: dict[str, list[Any]] = {
        "int": [0, 1, -1] if is_dim else [2, 1, _SIZE],
        "float": [0.5],
        "number": [2, 0.5],
        "bool": [True, False],
        "List[int]": [[0], [-1]] if is_dim else [[_SIZE, _SIZE], [2, 2], [2]],
        "List[number]": [[2, 0.5]],
        "ScalarType": [torch.float64, torch.int64, torch.int32, torch.bool],
    }
    if values := options.get(kind):
        return values
    return [None] if str(parameter.type).startswith("Optional") else []


def _tensor(ndim: int, dtype: torch.dtype, ranges: dict[bytes, Range], low: float) -> torch.Tensor:
    bounds = (
        (low, 2) if dtype.is_floating_point or dtype.is_complex else (0, 2 if dtype is torch.bool else _SIZE)
    )
    made = torch.empty((_SIZE,) * ndim, dtype=torch.float64).uniform_(*bounds).to(dtype)
    made = torch.rand(made.shape) < 0.5 if dtype is torch.bool else made
    ranges[raw_bytes(made)] = bounds
    return made


def _calls(op: Any, ndims: Sequence[int], dtypes: Sequence[torch.dtype], low: float) -> Iterator[ValidCall]:
    ranges, given, shapes = dict[bytes, Range](), dict[str, Any](), zip(ndims, dtypes, strict=True)
    others = {}
    for parameter in parameters_of(op):
        if "Tensor" in (kind := type_of(parameter)):
            ndim, dtype = next(shapes)
            ndim = 0 if re.fullmatch(_SCALARS, parameter.name) else ndim
            tensors = [_tensor(ndim, dtype, ranges, low) for _ in range(2)]
            given[parameter.name] = tensors if kind.startswith("List") else tensors[0]
        elif not parameter.has_default_value():
            others[parameter.name] = _numbers(parameter)
    for values in itertools.islice(itertools.product(*others.values()), _MOST_CALLS):
        yield arranged(op, given | dict(zip(others, values, strict=True)), ranges)


def _valid_calls(op: Any, dtype: torch.dtype, is_uniform: bool) -> dict[tuple[int, ...], list[ValidCall]]:
    """By the tensors' numbers of dimensions. One that must hold indices or flags is found by trying."""
    names = [parameter.name for parameter in parameters_of(op) if "Tensor" in type_of(parameter)]
    guess = [next((to for key, to in _BY_NAME.items() if re.fullmatch(key, name)), dtype) for name in names]
    kinds = (torch.int64, torch.bool) if dtype.is_floating_point and len(names) > 1 else ()
    others = ([*guess[:at], kind, *guess[at + 1 :]] for kind in kinds for at in range(len(names)))
    uniform = [(ndim,) * len(names) for ndim in _NDIMS[:3]]
    mixed = () if is_uniform else itertools.islice(itertools.product(_NDIMS, repeat=len(names)), _MOST_TRIES)
    shapes = list(dict.fromkeys([*uniform[:1], *mixed, *uniform]))
    for dtypes, low in itertools.product((guess, *others), (-2, 0)):
        tried = {id(call): (ndims, call) for ndims in shapes for call in _calls(op, ndims, dtypes, low)}
        found: dict[tuple[int, ...], list[ValidCall]] = {}
        for call in those_that_run([call for _, call in tried.values()]):
            found.setdefault(tried[id(call)][0], []).append(call)
        if found:
            return found
    return {}


def _misfits(call: ValidCall, offered: Offered) -> int:
    """In how many of the rule's strategies the op rejects the shards."""

    def on_shards(layouts: list[Layout]) -> ValidCall:
        tensors = zip(leaves_of_type(torch.Tensor, (call.args, call.kwargs)), layouts, strict=True)
        shards = (
            shard(tensor, at.indices(tensor.shape, 0)) if at.fits(tensor.shape) else tensor
            for tensor, at in tensors
        )
        own = map_leaves(
            lambda x: next(shards) if isinstance(x, torch.Tensor) else x, (call.args, call.kwargs)
        )
        return ValidCall(call.op, *own)

    calls = [*map(on_shards, offered(call))]
    return len(calls) - len(those_that_run(calls))


def invented(op: Any, dtype: torch.dtype, offered: Offered) -> list[ValidCall]:
    """torch's own ops get tensors of one shape, since some of them check nothing.

    A user's op often broadcasts by accident, where its rule was never meant to. So it gets the numbers of
    dimensions that suit the most of the rule's strategies, and of those the nearest to matrices.
    """
    is_torchs = op.namespace in ("aten", "prims")
    found = _valid_calls(op, dtype, is_torchs)
    if not is_torchs and found:
        first = next(iter(found))[:1]
        near = [call for call in found if call[:1] == first][:25]
        best = min(near, key=lambda ndims: _misfits(found[ndims][0], offered))
        higher = tuple(ndim + 1 for ndim in best)
        lifts = len(set(best)) == 1 and higher in found and not _misfits(found[higher][0], offered)
        found = {ndims: found[ndims] for ndims in ([best, higher] if lifts else [best])}
    return [call for calls in found.values() for call in calls]
