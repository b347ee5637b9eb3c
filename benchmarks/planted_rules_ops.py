"""Add the strategies of `planted.json` to torch's rules. `planted_rules.py` gives this to `--ops-from`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import TensorMeta
from torch.distributed.tensor._op_schema import OpStrategy
from torch.distributed.tensor._ops.utils import expand_to_full_mesh_op_strategy
from torch.utils._pytree import tree_leaves

PROPAGATOR: Any = DTensor._op_dispatcher.sharding_propagator


def _placement(kind: str) -> Any:
    return Replicate() if kind == "B" else Shard(int(kind[2])) if kind[0] == "S" else Partial(kind[2:-1])


def _row(kinds: list[str], results: list[Any], ndims: list[int], outs: int) -> list[Any]:
    """`kinds` are those of the first input, of the others and of the results. `results` shows which exist."""
    first, others, result = map(_placement, kinds)
    inputs = [first, *[others] * (len(ndims) - outs - 1)][: len(ndims) - outs] + [result] * outs
    fitting = [
        each if getattr(each, "dim", -1) < ndim else Replicate()
        for each, ndim in zip(inputs, ndims, strict=True)
    ]
    return [*(each and result for each in results), *fitting] if fitting[:1] == inputs[:1] else []


def _outs(op: Any) -> int:
    return sum(each.is_out for each in op._schema.arguments)


def _to_single_dim(base_fn: Any, kinds: list[str]) -> Any:
    def rule(op: Any, args: Any, kwargs: Any) -> Any:
        rows, given = (
            base_fn(op, args, kwargs),
            tree_leaves((args, kwargs), lambda x: isinstance(x, TensorMeta)),
        )
        ndims = [len(each.shape) for each in given if isinstance(each, TensorMeta)]
        results = (
            rows[0][: -len(ndims)]
            if rows
            else [each for each in op._schema.returns if "Tensor" in str(each.type)]
        )
        return [*rows, *filter(None, [_row(kinds, results, ndims, _outs(op))])]

    return rule


def _to_strategy(base_fn: Any, kinds: list[str]) -> Any:
    def rule(schema: Any) -> Any:
        found = base_fn(schema)
        specs = found.strategies[0].output_specs
        results = list(specs) if isinstance(specs, list | tuple) else [specs] * len(schema.op._schema.returns)
        ndims = [each.ndim for each in (*schema.args_strategy, *schema.kwargs_strategy)]
        if not (row := _row(kinds, results, ndims, _outs(schema.op))):
            return found
        added = expand_to_full_mesh_op_strategy(
            schema.get_mesh_from_args(), schema, [row], input_index=len(results)
        )
        return OpStrategy([*found.strategies, *added.strategies])

    return rule


def plant(name: str, kinds: list[str]) -> None:
    """It counts as one of torch's own wrappers, so the sweep treats the rule as it would an edited one."""
    for registry, wrap in (
        (PROPAGATOR.op_single_dim_strategy_funcs, _to_single_dim),
        (PROPAGATOR.op_strategy_funcs, _to_strategy),
    ):
        for op, entry in [(op, entry) for op, entry in registry.items() if str(op) == name]:
            rule = wrap(entry.func if wrap is _to_single_dim else entry, kinds)
            rule.__module__ = "torch.distributed.tensor.planted"
            registry[op] = replace(entry, func=rule) if wrap is _to_single_dim else rule
            return


for _name, _kinds in json.loads(Path("planted.json").read_text()).items():
    plant(_name, _kinds)
