"""Every combination of a test's arguments."""

import itertools
import os
from collections.abc import Iterable, Mapping
from typing import Any

from autotest._core.device_types import CUDA


def GenCartesianProduct(sets: Iterable[Iterable[Any]]) -> list[tuple[Any, ...]]:
    """With `ONEFLOW_TEST_CPU_ONLY` set, the value that names CUDA is left out."""
    left_out = CUDA if os.getenv("ONEFLOW_TEST_CPU_ONLY") else None
    kept = [
        [value for value in values if not (isinstance(value, str) and value == left_out)] for values in sets
    ]
    return list(itertools.product(*kept))


def GenArgList(arg_dict: Mapping[str, Iterable[Any]]) -> list[tuple[Any, ...]]:
    """The product of the dict's values, the last one changing fastest."""
    return GenCartesianProduct(arg_dict.values())


def GenArgDict(arg_dict: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    """`GenArgList`, with each value under its name."""
    return [dict(zip(arg_dict, values, strict=True)) for values in GenArgList(arg_dict)]
