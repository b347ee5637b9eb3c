"""Compare a distributed tensor framework with plain PyTorch, on every rank and in every layout.

pytest imports this package in every project that has it installed, so the names load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from autotest import sbp
    from autotest.api.decorators import autotest, globaltest, raises
    from autotest.api.layouts import all_placement, all_sbp, random_placement, random_sbp
    from autotest.api.tensors import choice_tensor, random_tensor
    from autotest.draw.generators import (
        constant,
        nothing,
        oneof,
        random,
        random_bool,
        random_device,
        random_dtype,
        random_or_nothing,
    )
    from autotest.models.check import check_model
    from autotest.placement import Placement
    from autotest.proxy.custom import dual
    from autotest.proxy.namespace import torch
    from autotest.targets.protocol import Target

__all__ = [
    "Placement",
    "Target",
    "all_placement",
    "all_sbp",
    "autotest",
    "check_model",
    "choice_tensor",
    "constant",
    "dual",
    "globaltest",
    "nothing",
    "oneof",
    "raises",
    "random",
    "random_bool",
    "random_device",
    "random_dtype",
    "random_or_nothing",
    "random_placement",
    "random_sbp",
    "random_tensor",
    "sbp",
    "torch",
]

_HOMES = (
    "placement",
    "draw.generators",
    "targets.protocol",
    "proxy.namespace",
    "proxy.custom",
    "api.layouts",
    "api.tensors",
    "api.decorators",
    "models.check",
)


def __getattr__(name: str) -> Any:
    if name == "sbp":
        return import_module("autotest.sbp")
    if name in __all__:
        for home in _HOMES:
            module = import_module(f"autotest.{home}")
            if name in module.__all__:
                globals()[name] = getattr(module, name)
                return globals()[name]
    raise AttributeError(f"module 'autotest' has no attribute {name!r}")
