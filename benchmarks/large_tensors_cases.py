"""What `large_tensors.py` runs on the ranks."""

import json
import resource
import time
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch
from large_tensors import NAMES

from autotest import all_placement, autotest, dual, random_tensor, sbp

LAYOUTS = {
    "split": (sbp.split(0), sbp.broadcast),
    "inner": (sbp.split(1), sbp.split(0)),  # the product is a pending sum
    "partial": (sbp.partial_sum, sbp.broadcast),
}
SHAPES = (10_000, 1000), (1000, 1000)


@pytest.fixture(autouse=True)
def usage() -> Iterator[None]:
    start = time.perf_counter()
    yield
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    # In one write, since the ranks share their output.
    print(f"\nUSAGE {json.dumps([time.perf_counter() - start, peak])}\n", end="")


def with_fault(op: Callable[..., Any], fault: str) -> Callable[..., Any]:
    def wrong_value(*tensors: Any) -> Any:
        return op(*tensors) * 1.01

    def wrong_gradient(*tensors: Any) -> Any:
        result = op(*tensors)
        result.register_hook(lambda gradient: gradient * 1.01)
        return result

    return op if fault == "right" else dual(op, wrong_value if fault == "value" else wrong_gradient)


@pytest.mark.parametrize("name", NAMES)
@autotest(n=1)
def test_large(name: str) -> Any:
    op, layout, fault = name.split("-")
    operands = list(zip(SHAPES, LAYOUTS[layout], strict=True))[: 1 + (op == "matmul")]
    tensors = (random_tensor(shape=shape).to_global(all_placement()[0], each) for shape, each in operands)
    return with_fault(getattr(torch, op), fault)(*tensors)
