"""Nested arguments and results: lists, tuples, named tuples, dicts, slices and dataclasses.

These are quick, for what torch's own functions take and give. `nests.py` handles any other object.
"""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

_SEQUENCES = (list, tuple, deque)
_ATOMS = frozenset({int, float, bool, str, type(None)})


@dataclasses.dataclass(eq=False)
class Container:
    """An argument or result that the functions here cannot walk, such as an object or a nest with a cycle.

    They see only its `variables`, by path. `replay.filled` makes a copy of `content` with tensors for them.
    """

    content: Any
    variables: dict[str, Any]


def _is_leaf_type(kind: type) -> bool:
    is_record = dataclasses.is_dataclass(kind) and not kind.__module__.startswith("autotest.")
    return not (is_record or issubclass(kind, (*_SEQUENCES, dict, SimpleNamespace, slice)))


_is_leaf: Callable[[type], bool] = lru_cache(maxsize=1024)(_is_leaf_type)


def _children(node: Any) -> dict[Any, Any]:
    if isinstance(node, _SEQUENCES):
        return dict(enumerate(node))
    if isinstance(node, dict):
        return node
    if isinstance(node, SimpleNamespace):
        return vars(node)
    if isinstance(node, slice):
        return {"start": node.start, "stop": node.stop, "step": node.step}
    return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}


def map_leaves(function: Callable[[Any], Any], node: Any) -> Any:
    """The same nest with `function` applied to each leaf other than None, strings and plain numbers."""
    kind: type = type(node)
    if kind is tuple or kind is list:
        mapped = []
        for child in node:
            mapped.append(map_leaves(function, child))
        return mapped if kind is list else tuple(mapped)
    if kind in _ATOMS:
        return node
    if _is_leaf(kind):
        return function(node)
    if kind is dict and not node:
        return {}
    return _rebuilt(node, {key: map_leaves(function, child) for key, child in _children(node).items()})


def leaves_of_type(kinds: Any, node: Any) -> list[Any]:
    kind: type = type(node)
    if _is_leaf(kind):
        if kind is Container:
            return [each for each in node.variables.values() if isinstance(each, kinds)]
        return [node] if isinstance(node, kinds) else []
    found = []
    for child in node if kind is tuple or kind is list else _children(node).values():
        found += leaves_of_type(kinds, child)
    return found


def _rebuilt(node: Any, mapped: dict[Any, Any]) -> Any:
    kind = type(node)
    if kind is dict:
        return mapped
    if kind is slice or hasattr(node, "_fields"):
        return kind(*mapped.values())
    if isinstance(node, _SEQUENCES):
        return kind(list(mapped.values()))
    rebuilt = copy.copy(node)
    for key, child in mapped.items():
        if isinstance(node, dict):
            rebuilt[key] = child
        else:
            object.__setattr__(rebuilt, key, child)
    return rebuilt


def leaves(node: Any, path: str = "") -> list[tuple[str, Any]]:
    """Each leaf, after the Python expression that reaches it from the root, such as `[0]['loss']`."""
    if _is_leaf(type(node)):
        if type(node) is Container:
            return [(path + rest, each) for rest, each in node.variables.items()]
        return [(path, node)]
    indexed, found = isinstance(node, (*_SEQUENCES, dict)), []
    for key, child in _children(node).items():
        found += leaves(child, f"{path}[{key!r}]" if indexed else f"{path}.{key}")
    return found


def with_leaves(node: Any, new: Iterator[Any]) -> Any:
    """The same nest with other leaves, given in the order of `leaves`."""
    if _is_leaf(type(node)):
        return next(new)
    return _rebuilt(node, {key: with_leaves(child, new) for key, child in _children(node).items()})
