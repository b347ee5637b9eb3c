"""The frameworks under test."""

import sys
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from autotest.targets.protocol import Target

_GROUP = "autotest.targets"
_BUILT_IN = {
    "dtensor": "autotest._adapters.dtensor.adapter:DTensorTarget",
    "torch": "autotest._adapters.plain.adapter:PlainTarget",
    "paddle": "autotest._adapters.paddle.adapter:PaddleTarget",
    "oneflow": "autotest._adapters.oneflow.adapter:OneFlowTarget",
}
# For a target whose framework is optional: the module that it needs, and how to get that.
_OPTIONAL = {
    "paddle": ("paddle", "pip install '.[paddle]'"),
    "oneflow": ("oneflow", "launch/oneflow, which builds the Python 3.10 environment that it needs"),
}


@cache
def registered_target(name: str) -> EntryPoint:
    if name in _BUILT_IN:
        return EntryPoint(name, _BUILT_IN[name], _GROUP)
    installed = {entry.name: entry for entry in entry_points(group=_GROUP)}
    if name not in installed:
        raise ValueError(f"unknown target {name!r}; choose from {', '.join([*_BUILT_IN, *installed])}")
    return installed[name]


def find_target(name: str) -> EntryPoint:
    """One that can run here. Nothing is imported, as a framework may take seconds and start threads."""
    if name in _OPTIONAL and find_spec(_OPTIONAL[name][0]) is None:
        raise ValueError(
            f"the target {name} needs a framework that is not installed; in autotest's clone, run: "
            f"{_OPTIONAL[name][1]}"
        )
    if name == "oneflow" and name in sys.modules and f"{__name__}.{name}.adapter" not in sys.modules:
        raise ValueError(
            "importing oneflow fixes its ranks, so the target oneflow must be the first to do it; "
            "import it inside the functions that use it, not at the top of a file"
        )
    return registered_target(name)


@cache
def load_target(name: str) -> "Target":
    from autotest.targets.protocol import with_defaults

    return with_defaults(find_target(name).load()())
