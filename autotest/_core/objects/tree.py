"""Walk nested arguments and results: lists, tuples, named tuples, dicts, slices and dataclasses.

These walks are quick, for what torch's own functions take and give. They keep no track of cycles or of parts
that occur twice, as those of `nests.py` do. Both leave it to `parts.py` to open and rebuild an object.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from autotest._core.objects.parts import children_of, is_container, step_to, with_children

_UNMAPPED = frozenset({int, float, bool, str, type(None)})


@dataclass(eq=False)
class Box:
    """An argument or result that the functions here cannot walk, such as an object or a nest with a cycle.

    They see only its `variables`, by path. `replay.filled` makes a copy of `content` with tensors for them.
    """

    content: Any
    variables: dict[str, Any]


def map_leaves(function: Callable[[Any], Any], node: Any) -> Any:
    """The same nest with `function` applied to each leaf other than None, strings and plain numbers."""
    kind: type = type(node)
    if kind is tuple or kind is list:
        mapped = []
        for child in node:
            if type(child) in _UNMAPPED:
                mapped.append(child)
            else:
                mapped.append(map_leaves(function, child) if is_container(type(child)) else function(child))
        return mapped if kind is list else tuple(mapped)
    if kind in _UNMAPPED:
        return node
    if kind is dict:
        return {key: map_leaves(function, child) for key, child in node.items()} if node else {}
    if not is_container(kind):
        return function(node)
    return with_children(node, {key: map_leaves(function, child) for key, child in children_of(node).items()})


def leaves_of_type(kinds: Any, node: Any) -> list[Any]:
    kind: type = type(node)
    if not is_container(kind):
        if kind is Box:
            return [leaf for leaf in node.variables.values() if isinstance(leaf, kinds)]
        return [node] if isinstance(node, kinds) else []
    found = []
    for child in node if kind is tuple or kind is list else children_of(node).values():
        found += leaves_of_type(kinds, child)
    return found


def leaves(node: Any, path: str = "") -> list[tuple[str, Any]]:
    """Each leaf, after the Python expression that reaches it from the root, such as `[0]['loss']`."""
    kind: type = type(node)
    if not is_container(kind):
        if kind is Box:
            return [(path + rest, leaf) for rest, leaf in node.variables.items()]
        return [(path, node)]
    found = []
    if kind is tuple or kind is list:
        for index, child in enumerate(node):
            found += leaves(child, f"{path}[{index}]")
    else:
        for key, child in children_of(node).items():
            found += leaves(child, path + step_to(node, key))
    return found


def with_leaves(node: Any, new: Iterator[Any]) -> Any:
    """The same nest with other leaves, given in the order of `leaves`."""
    if not is_container(type(node)):
        return next(new)
    return with_children(node, {key: with_leaves(child, new) for key, child in children_of(node).items()})
