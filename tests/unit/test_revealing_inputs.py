"""What a default run draws by itself: large and tiny values, and empty shards that reach kernels."""

import pytest
import torch
from one_process import run_here

from autotest import dual, oneof, random, random_tensor, sbp
from autotest._api.tensors import _shape
from autotest._core.world import world
from autotest._draw.choices import Choices, Recipe, drawing_from
from autotest._draw.layouts import draw_layout
from autotest._draw.meshes import draw_placement
from autotest.compat import oneflow
from autotest.placement import mesh_shape


def largest_elements(draw, n=30, **options):
    found = []

    def body():
        tensor = draw()
        found.append(tensor.reference.abs().max().item())
        return tensor.clone()

    assert not run_here(body, n, **options).findings
    return found


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.complex64], ids=str)
def test_some_cases_are_large_and_some_tiny(dtype):
    found = largest_elements(lambda: random_tensor(2, 4, 4, dtype=dtype))
    assert 1e4 <= max(found) < 1e6 and 0 < min(found) < 2e-3
    assert sum(1 <= size < 3 for size in found) >= 20


def test_integers_are_large_where_they_fit():
    assert max(largest_elements(lambda: random_tensor(2, 4, 4, dtype=torch.int16))) >= 1e4
    assert max(largest_elements(lambda: random_tensor(2, 4, 4, dtype=torch.int8))) <= 10


@pytest.mark.parametrize(
    ("draw", "options"),
    [
        (lambda: random_tensor(2, 4, 4, low=0), {}),
        (lambda: random_tensor(2, 4, 4, high=1), {}),
        (lambda: random_tensor(2, 4, 4), {"atol": 1e-3}),
        (lambda: oneflow.random_tensor(2, 4, 4), {}),
    ],
    ids=["low", "high", "atol", "oneflow"],
)
def test_a_bound_or_a_tolerance_keeps_values_ordinary(draw, options):
    assert all(0.1 < size <= 2 for size in largest_elements(draw, 15, **options))


def test_a_finding_that_needs_no_large_values_shrinks_to_plain_ones():
    has_been_large = []

    def late_fault(x):
        has_been_large.append(x.abs().max() > 100)
        return x * 2 if any(has_been_large) else x * 1

    tally = run_here(lambda: dual(lambda x: x * 1, late_fault)(random_tensor(1, 4)), 7, auto_backward=False)
    assert tally.findings and not has_been_large[-1]


SIZES = {
    "open": lambda: (None, []),
    "drawn": lambda: (2, [random(1, 9), 3]),
    "derived": lambda: (2, [2, random(1, 9) * 2]),
    "listed": lambda: (1, [oneof(2, 3, 4, 12)]),
    "as a value": lambda: (1, [random(1, 9).value()]),
    "fixed": lambda: (2, [3, 4]),
}


def reaches_a_kernel(seed, attempt, sizes):
    choices = Choices(seed, Recipe(attempt))
    with drawing_from(choices):
        ndim, dims = sizes()
        shape = _shape(choices, "tensor0", ndim, dims, None, False)
    layout = draw_layout(choices, "tensor0", draw_placement(choices), torch.empty(shape, device="meta"))
    for kind, ranks in zip(layout.sbp, mesh_shape(layout.placement), strict=True):
        if kind.kind == "split" and kind == sbp.split(kind.dim):
            rows = shape[kind.dim]
            return rows >= ranks and len(torch.empty(rows).chunk(ranks)) < ranks
    return False


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("ranks", [3, 4, 8])
def test_every_run_has_an_empty_shard_that_dtensor_keeps(monkeypatch, ranks, sizes):
    monkeypatch.setattr(world, "size", ranks)
    attempts = range(4 if ranks == 3 or sizes == "open" else 25)
    for seed in map(str, range(20)):
        assert any(reaches_a_kernel(seed, attempt, SIZES[sizes]) for attempt in attempts), seed
