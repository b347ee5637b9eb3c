"""The frameworks under test. A built-in one has a folder here and a row in `_BUILT_IN`."""

import sys
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from autotest.targets.protocol import Target

_GROUP = "autotest.targets"


@dataclass(frozen=True)
class _BuiltIn:
    """A target that comes with autotest. Its adapter is imported only when a test asks for it."""

    adapter: str  # "module:class", below this package
    framework: str = ""  # the module that it needs, if that is optional
    install: str = ""  # how to get that
    joins_on_import: bool = False  # so that none but the adapter may be the first to import it


_BUILT_IN = {
    "dtensor": _BuiltIn("dtensor.adapter:DTensorTarget"),
    "torch": _BuiltIn("plain.adapter:PlainTarget"),
    "paddle": _BuiltIn("paddle.adapter:PaddleTarget", "paddle", "pip install '.[paddle]'"),
    "oneflow": _BuiltIn(
        "oneflow.adapter:OneFlowTarget",
        "oneflow",
        "launch/oneflow, which builds the Python 3.10 environment that it needs",
        joins_on_import=True,
    ),
}


@cache
def registered_target(name: str) -> EntryPoint:
    if name in _BUILT_IN:
        return EntryPoint(name, f"{__name__}.{_BUILT_IN[name].adapter}", _GROUP)
    installed = {entry.name: entry for entry in entry_points(group=_GROUP)}
    if name not in installed:
        raise ValueError(f"unknown target {name!r}; choose from {', '.join([*_BUILT_IN, *installed])}")
    return installed[name]


def find_target(name: str) -> EntryPoint:
    """One that can run here. Nothing is imported, as a framework may take seconds and start threads."""
    entry, row = registered_target(name), _BUILT_IN.get(name)
    if row and row.framework and find_spec(row.framework) is None:
        raise ValueError(
            f"the target {name} needs a framework that is not installed; in autotest's clone, run: "
            f"{row.install}"
        )
    if row and row.joins_on_import and row.framework in sys.modules and entry.module not in sys.modules:
        raise ValueError(
            f"importing {row.framework} fixes its ranks, so the target {name} must be the first to do it; "
            "import it inside the functions that use it, not at the top of a file"
        )
    return entry


@cache
def load_target(name: str) -> "Target":
    from autotest.targets.protocol import with_defaults  # with torch, which reading an option must not import

    return with_defaults(find_target(name).load()())
