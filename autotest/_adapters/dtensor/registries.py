"""Find the function that is DTensor's rule for an op. The registries are private APIs."""

import functools
import inspect
import re
import sys
from collections import Counter
from typing import Any

from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.distributed.tensor import DTensor

from autotest._core.disk import package_path
from autotest.targets._rules import ShardingRule

DISPATCHER: Any = DTensor._op_dispatcher
PROPAGATOR: Any = DISPATCHER.sharding_propagator
HANDLERS: dict[Any, Any] = DISPATCHER._custom_op_handlers
SINGLE_DIM: dict[Any, Any] = getattr(PROPAGATOR, "op_single_dim_strategy_funcs", {})
STRATEGIES: dict[Any, Any] = PROPAGATOR.op_strategy_funcs
_IN_ORDER = (HANDLERS, SINGLE_DIM, STRATEGIES, PROPAGATOR.op_to_rules)  # in which DTensor looks
_DTENSOR = "torch.distributed.tensor"


def registered() -> list[Any]:
    return sorted({op for registry in _IN_ORDER for op in registry if isinstance(op, OpOverload)}, key=str)


def decomposed() -> list[Any]:
    """Composite ops are left out, since autograd takes them apart before DTensor sees them."""
    if not hasattr(PROPAGATOR, "decomp_strategy"):
        return []
    ops = {op for op in decomposition_table if isinstance(op, OpOverload) and op.namespace == "aten"}
    return sorted((op for op in ops - set(registered()) if not op._can_decompose()), key=str)


def _unwrapped(entry: Any) -> Any:
    """The function that somebody wrote, inside the wrappers of `register_sharding` and of op variants."""
    while True:
        is_wrapper = getattr(getattr(entry, "func", entry), "__module__", "").startswith(_DTENSOR)
        if isinstance(entry, functools.partial) and is_wrapper and entry.args and callable(entry.args[0]):
            entry = entry.args[0]
        elif hasattr(entry, "func"):
            entry = entry.func
        elif is_wrapper and "base_fn" in getattr(getattr(entry, "__code__", None), "co_freevars", ()):
            entry = inspect.getclosurevars(entry).nonlocals["base_fn"]
        else:
            return entry if inspect.isroutine(entry) else type(entry).__call__


def function_of(op: Any) -> Any:
    """The op's rule, or else its decomposition, or None."""
    for registry in _IN_ORDER:
        if op in registry:
            return _unwrapped(registry[op])
    return inspect.unwrap(_unwrapped(decomposition_table[op])) if op in decomposition_table else None


@functools.lru_cache(maxsize=1)
def _ops_by_code(*_sizes: int) -> Counter[Any]:
    return Counter(getattr(function_of(op), "__code__", None) for op in registered())


@functools.lru_cache(maxsize=256)
def _source(code: Any) -> str:
    """The line of the `def`. That of the code is the first decorator's."""
    try:
        lines, first = inspect.getsourcelines(code)
    except OSError:
        lines, first = [], code.co_firstlineno
    below = next((at for at, line in enumerate(lines) if re.match(rf"\s*def {code.co_name}\b", line)), 0)
    return f"{package_path(code.co_filename)}:{first + below}"


def described(function: Any, kind: str = "rule") -> ShardingRule | None:
    if not hasattr(function, "__code__"):
        return None
    code, module = function.__code__, function.__module__ or ""
    has_name = "<" not in function.__qualname__ and (
        kind != "rule" or getattr(sys.modules.get(module), function.__name__, None) is function
    )
    ops = _ops_by_code(*map(len, _IN_ORDER))[code] or 1
    name = function.__qualname__.replace("<locals>.", "")
    return ShardingRule(kind, name, module, _source(code), ops, not has_name)


def rule_of(op: Any) -> ShardingRule | None:
    has_rule = any(op in registry for registry in _IN_ORDER)
    return described(
        function_of(op), "handler" if op in HANDLERS else "rule" if has_rule else "decomposition"
    )
