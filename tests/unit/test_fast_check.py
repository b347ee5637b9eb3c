"""The fast check spares the judge some work, and must never overrule it."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from one_process import traces, verdict_on

from autotest import sbp
from autotest._draw.terms import partial_terms
from autotest._oracle.fast_check import all_clear, summarise
from autotest._oracle.tensors.closeness import Strictness, margin
from autotest._program.replay import shard
from autotest._ranks.channel import encoded
from autotest.placement import Layout, Placement

LAYOUTS = [sbp.broadcast, sbp.split(0), sbp.split(1), sbp.split(0, 2), sbp.partial_sum, sbp.partial_avg]
STRICTNESSES = [
    Strictness(),
    Strictness(exact_replicas=False),
    Strictness(rtol=1e-3, atol=0.0),
    Strictness(rtol=0.0, atol=0.0),
    Strictness(rtol=0.5, pcc=0.9999),
]


def right_shards(x, ranks, held_sbp, seed=0):
    """What the ranks should return for `torch.neg(x)`."""
    if held_sbp.kind == "partial":
        terms = partial_terms(-x, held_sbp.reduction, ranks, np.random.default_rng(seed))
        return [term.clone() for term in terms]
    layout = Layout(Placement("cpu", range(ranks)), (held_sbp,))
    return [shard(-x, layout.indices(x.shape, rank)).contiguous().clone() for rank in range(ranks)]


def is_cleared(seen, strictness):
    summaries = [summarise(trace, rank, strictness) for rank, trace in enumerate(seen)]
    return all_clear(json.loads(encoded(summaries)), strictness)


@settings(max_examples=300)
@given(
    ranks=st.integers(2, 3),
    held_sbp=st.sampled_from([*LAYOUTS, sbp.partial_max]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float64]),
    scale=st.sampled_from([1.0, 2.0**17, 2.0**-28]),
    strictness=st.sampled_from(STRICTNESSES),
    margins=st.sampled_from([0, 0.25, 0.9, 1.1, 3, 8, 30, 1000, float("inf"), float("nan")]),
    on_all_ranks=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_the_judge_clears_whatever_the_fast_check_clears(
    ranks, held_sbp, dtype, scale, strictness, margins, on_all_ranks, seed
):
    x = (torch.randn(1 + seed % 5, 3, generator=torch.Generator().manual_seed(seed)) * scale).to(dtype)
    held = right_shards(x, ranks, held_sbp, seed)
    for local in held if on_all_ranks else [held[seed % ranks]]:
        local.view(-1)[-1:] *= 1 + margins * margin(dtype)
    seen = traces(torch.neg, x, sbp.broadcast, held, held_sbp)
    if is_cleared(seen, strictness):
        verdict = verdict_on(seen, strictness)
        assert not verdict.findings and verdict.cleared == [0, 1]


@pytest.mark.parametrize("scale", [1.0, 2.0**17, 2.0**-28])
@pytest.mark.parametrize("held_sbp", LAYOUTS, ids=repr)
def test_rounding_is_cleared_without_the_judge_and_a_fault_is_not(held_sbp, scale):
    x = torch.arange(1.0, 13.0).view(4, 3) * scale
    for factor, is_right in ((1, True), (1 + 2**-22, True), (1.001, False)):
        held = [local * factor for local in right_shards(x, 2, held_sbp)]
        assert is_cleared(traces(torch.neg, x, sbp.broadcast, held, held_sbp), Strictness()) == is_right
