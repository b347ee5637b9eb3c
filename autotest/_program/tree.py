"""Nested arguments and results: lists, tuples, named tuples, dicts, slices and dataclasses."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

_SEQUENCES = (list, tuple, deque)
_ATOMS = frozenset({int, float, bool, str, type(None)})


def _children(node: Any) -> dict[Any, Any] | None:
    if isinstance(node, _SEQUENCES):
        return dict(enumerate(node))
    if isinstance(node, dict):
        return node
    if isinstance(node, SimpleNamespace):
        return vars(node)
    if isinstance(node, slice):
        return {"start": node.start, "stop": node.stop, "step": node.step}
    if dataclasses.is_dataclass(node) and not isinstance(node, type) and not _is_ours(node):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def _is_ours(node: Any) -> bool:
    return type(node).__module__.startswith("autotest.")


def map_leaves(function: Callable[[Any], Any], node: Any) -> Any:
    """The same nest with `function` applied to each leaf other than None, strings and plain numbers."""
    kind = type(node)
    if kind in _ATOMS:
        return node
    if kind is tuple or kind is list:
        return kind([map_leaves(function, child) for child in node])
    children = _children(node)
    if children is None:
        return function(node)
    return _rebuilt(node, {key: map_leaves(function, child) for key, child in children.items()})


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


def leaves(node: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf, after the Python expression that reaches it from the root, such as `[0]['loss']`."""
    children = None if type(node) in _ATOMS else _children(node)
    if children is None:
        yield path, node
        return
    indexed = isinstance(node, (*_SEQUENCES, dict))
    for key, child in children.items():
        yield from leaves(child, f"{path}[{key!r}]" if indexed else f"{path}.{key}")


def with_leaves(node: Any, new: Iterator[Any]) -> Any:
    """The same nest with other leaves, given in the order of `leaves`."""
    children = _children(node)
    if children is None:
        return next(new)
    return _rebuilt(node, {key: with_leaves(child, new) for key, child in children.items()})
