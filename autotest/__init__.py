"""Find silently wrong numbers in distributed tensor ops, models and training scripts.

pytest imports this package in every project that has it installed, so the names load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from autotest._core.imports import collector_paused

__version__ = "0.2.0"

if TYPE_CHECKING:
    import torch  # editors complete its names, which the dual one shares

    from autotest import sbp
    from autotest._api.decorators import autotest, globaltest, raises
    from autotest._api.layouts import all_placement, all_sbp, random_placement, random_sbp
    from autotest._api.tensors import choice_tensor, random_tensor
    from autotest._draw.generators import (
        constant,
        nothing,
        oneof,
        random,
        random_bool,
        random_device,
        random_dtype,
        random_or_nothing,
    )
    from autotest._models.check import check_model
    from autotest._proxy.custom import dual
    from autotest.placement import Placement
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

# The modules whose `__all__` has those names, cheapest first.
_HOMES = (
    "placement",
    "_draw.generators",
    "targets.protocol",
    "_proxy.namespace",
    "_proxy.custom",
    "_api.layouts",
    "_api.tensors",
    "_api.decorators",
    "_models.check",
)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


@collector_paused()
def _load(name: str) -> Any:
    if name == "sbp":
        return import_module("autotest.sbp")
    if name in __all__:
        for home in _HOMES:
            module = import_module(f"autotest.{home}")
            if name in module.__all__:
                globals()[name] = getattr(module, name)
                return globals()[name]
    raise AttributeError(f"module 'autotest' has no attribute {name!r}")


if not TYPE_CHECKING:  # a type checker would take any mistyped name for one of these
    __getattr__ = _load
