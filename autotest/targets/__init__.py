"""The frameworks under test."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from autotest.targets.protocol import Target

_GROUP = "autotest.targets"
_BUILT_IN = {
    "dtensor": "autotest.targets.dtensor:DTensorTarget",
    "torch": "autotest.targets.plain:PlainTarget",
}


@cache
def find_target(name: str) -> EntryPoint:
    if name in _BUILT_IN:
        return EntryPoint(name, _BUILT_IN[name], _GROUP)
    installed = {entry.name: entry for entry in entry_points(group=_GROUP)}
    if name not in installed:
        raise ValueError(f"unknown target {name!r}; choose from {', '.join([*_BUILT_IN, *installed])}")
    return installed[name]


@cache
def load_target(name: str) -> "Target":
    return find_target(name).load()()
