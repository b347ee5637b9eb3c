"""Ask sharding propagation what it offers for a call, and what it chooses. These are private APIs."""

import functools
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._op_schema import OpSchema, TupleStrategy
from torch.distributed.tensor.debug import _get_fast_path_sharding_prop_cache_stats
from torch.utils._pytree import tree_leaves, tree_map_only

from autotest._adapters.dtensor import registries
from autotest._adapters.dtensor.placements import wanted_layout
from autotest._adapters.dtensor.registries import DISPATCHER, HANDLERS, PROPAGATOR, SINGLE_DIM, STRATEGIES
from autotest.placement import Layout, Placement
from autotest.targets._origins import unwrapped
from autotest.targets._rules import RuleDecision

Placements = tuple[Any, ...]


def cache_counts() -> tuple[int, int]:
    """The hits and the misses so far."""
    hits, misses = _get_fast_path_sharding_prop_cache_stats()
    slow = PROPAGATOR.propagate_op_sharding.cache_info()
    return hits + slow.hits, misses + slow.misses


def schema_of(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The call as rules see it, or None if DTensor does not get that far."""
    try:
        return DISPATCHER.unwrap_to_op_info(op, args, kwargs).schema
    except (RuntimeError, AssertionError, ValueError):  # the call itself raises this too
        return None


def _specs(nest: Any) -> list[DTensorSpec]:
    return [each for each in tree_leaves(nest) if isinstance(each, DTensorSpec)]


def _layouts(specs: Sequence[DTensorSpec]) -> list[Layout]:
    return [wanted_layout(each.mesh, each.placements, each.ndim if each.tensor_meta else 0) for each in specs]


@dataclass(frozen=True)
class _CachedSharding:
    """All that a cache entry decides."""

    inputs: list[Layout]
    results: list[Layout]
    metas: list[Any]
    arguments: str  # those that are replaced, such as a size by the shard's
    is_bypassed: bool


def _choice(schema: Any) -> _CachedSharding:
    sharding = PROPAGATOR.propagate_op_sharding_non_cached(schema)
    moved = sharding.redistribute_schema if sharding.needs_redistribute else schema
    results, replaces = _specs(sharding.output_spec), sharding.use_val_from_redistribute_schema
    return _CachedSharding(
        _layouts(_specs((moved.args_schema, schema.kwargs_schema))),  # keyword arguments are never moved
        _layouts(results),
        [(each.shape, each.tensor_meta.dtype) for each in results if each.tensor_meta],
        repr([each for each in tree_leaves(moved.args_schema) if isinstance(each, int)]) * replaces,
        not results and sharding.redistribute_schema is schema,
    )


def _choices(schemas: Sequence[Any]) -> Iterator[_CachedSharding]:
    for schema in schemas:
        try:
            yield _choice(schema)
        except Exception:  # then the cache has no entry for it
            continue


def decision(op: Any, schema: Any, result: Any, cached: Sequence[Any] | None) -> RuleDecision:
    """`result` has the specs that the call gave. `cached` has the calls that filled the cache, if it hit."""
    rule = registries.rule_of(op)
    if schema is None:
        return RuleDecision(rule)
    if op in HANDLERS:  # which moves nothing unless it says so, in calls of its own
        return RuleDecision(rule, _layouts(_specs((schema.args_schema, schema.kwargs_schema))))
    try:
        fresh = _choice(schema)
    except Exception as error:
        codes = [frame.f_code for frame, _ in traceback.walk_tb(unwrapped(error).__traceback__)]
        is_rules = getattr(registries.function_of(op), "__code__", None) in codes
        return RuleDecision(rule, is_stale=bool(cached), raised_in="" if is_rules else codes[-1].co_name)
    if fresh.is_bypassed:
        rule = registries.described(type(PROPAGATOR).propagate_op_sharding_non_cached, "handler")
    if cached:
        entries, given = list(_choices(cached)), _specs(result)
        got = _layouts(given), [(each.shape, each.tensor_meta.dtype) for each in given if each.tensor_meta]
        served = [each for each in entries if (each.results, each.metas) == got] or entries
        if served and fresh not in served:
            return RuleDecision(rule, served[-1].inputs, served[-1].results, is_stale=True)
    return RuleDecision(rule, fresh.inputs, fresh.results)


def specs_in(result: Any) -> Any:
    return tree_map_only(DTensor, lambda each: each._spec, result)


def _probes(mesh: DeviceMesh, tensors: Sequence[torch.Tensor], is_full: bool) -> Iterator[list[Placements]]:
    """Layouts of the inputs to ask with, since what a rule offers may depend on those that it is shown."""
    whole = (Replicate(),) * mesh.ndim

    def each_in(placement: Any, only: int | None = None) -> list[Placements]:
        fits = (getattr(placement, "dim", -1) < each.ndim for each in tensors)
        return [
            (placement,) * mesh.ndim if fit and only in (None, at) else whole for at, fit in enumerate(fits)
        ]

    kinds = [Shard(dim) for dim in range(max(each.ndim for each in tensors) if is_full else 1)]
    yield each_in(Replicate())
    for kind in (*kinds, *(Partial(name) for name in ("sum", "avg", "max", "min") if is_full)):
        yield each_in(kind)
        if is_full and len(tensors) > 1:
            yield each_in(kind, 0)


def _strategy(op: Any, mesh: DeviceMesh, schema: Any, meta: Any) -> Any:
    wrapped = PROPAGATOR._wrap_with_op_strategy(schema)
    if op in SINGLE_DIM:
        from torch.distributed.tensor._ops.single_dim_strategy import _expand_single_dim_strategy_to_mesh

        expanded = _expand_single_dim_strategy_to_mesh(mesh, wrapped, SINGLE_DIM[op], meta)
        return expanded(op, wrapped.args_meta, wrapped.kwargs_meta)
    return (
        STRATEGIES[op](wrapped) if op in STRATEGIES else PROPAGATOR.decomp_strategy.propagate_strategy(schema)
    )


def _wanted(option: Any, count: int) -> list[Placements]:
    """The placements of so many tensors. Those that it leaves out, such as `out`, get the results'."""
    results = [each.placements for each in _specs(option.output_specs)]
    given = [each.placements for each in option.input_specs or () if each is not None]
    missing = count - len(given)
    return [*given, *(results * missing)[:missing]][:count]


def _options(strategy: Any, schema: Any, count: int) -> Iterator[list[Placements]]:
    if not isinstance(strategy, TupleStrategy):
        yield from (_wanted(each, count) for each in strategy.strategies) if strategy else ()
        return
    # A foreach op has a strategy for each position in its lists.
    arguments = [each for each in (*schema.args_schema, *schema.kwargs_schema.values()) if _specs(each)]
    children: Any = strategy.children
    for number in range(max(len(each.strategies) for each in children)):
        rows = [_wanted(each.strategies[number % len(each.strategies)], len(arguments)) for each in children]
        if all(len(row) == len(arguments) for row in rows):
            yield [row[at] for at, each in enumerate(arguments) for row in rows[: len(_specs(each))]]


@functools.cache
def _without_groups(placement: Placement) -> DeviceMesh:
    return DeviceMesh(placement.type, placement.ranks, _init_backend=False)


def offered(op: Any, args: Any, kwargs: dict[str, Any], placement: Placement) -> list[list[Layout]]:
    mesh = _without_groups(placement)
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    if not tensors or not (op in SINGLE_DIM or op in STRATEGIES):
        return []
    found: dict[tuple[Placements, ...], None] = {}
    meta = None
    # A single-dim rule is not shown the layouts, but what it offers is filtered by those of written tensors.
    for probe in _probes(mesh, tensors, op not in SINGLE_DIM or op._schema.is_mutable):
        specs = iter(
            DTensorSpec(mesh, placements, TensorMeta(each.shape, each.stride(), each.dtype))
            for each, placements in zip(tensors, probe, strict=True)
        )
        schema = OpSchema(op, *tree_map_only(torch.Tensor, lambda _: next(specs), (tuple(args), kwargs)))  # noqa: B023
        try:
            meta = meta or PROPAGATOR._propagate_tensor_meta_non_cached(schema)
            options = list(_options(_strategy(op, mesh, schema, meta), schema, len(tensors)))
        except Exception:  # the rule declines these layouts, or fails on them, which a drawn case will show
            continue
        found |= dict.fromkeys(tuple(each) for each in options if len(each) == len(tensors))
    return [
        [
            wanted_layout(mesh, placements, tensor.ndim)
            for placements, tensor in zip(each, tensors, strict=True)
        ]
        for each in found
    ]
