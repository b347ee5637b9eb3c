"""The oracle on hand-made shards."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from one_process import judged

from autotest import sbp
from autotest._oracle.evidence.kinds import Evidence, ReplicaMismatch, WrongRequiresGrad, WrongTensor
from autotest._oracle.evidence.trace import Event
from autotest._oracle.tensors.assembly import assemble
from autotest._oracle.tensors.closeness import Strictness
from autotest._program.replay import shard
from autotest.placement import Layout, Placement
from autotest.sbp import Sbp
from autotest.targets.protocol import Piece

X, S, B, P = torch.tensor([1.0, 2.0, 3.0]), sbp.split(0), sbp.broadcast, sbp.partial_sum


def tensors(*rows):
    return [torch.tensor(row, dtype=torch.float32) for row in rows]


@pytest.mark.parametrize(
    ("held", "layout"),
    [
        (tensors([-1, -2], [-3]), S),
        (tensors([-1], [-2], [-3], []), S),
        (tensors([-1, -2, -3], [-1, -2, -3]), B),
        (tensors([4, 0, -1], [-5, -2, -2]), P),
    ],
)
def test_right_shards_pass_in_any_layout(held, layout):
    verdict = judged(torch.neg, X, S, held, layout)
    assert (verdict.findings, verdict.compared) == ([], 1)


@pytest.mark.parametrize(
    ("held", "layout", "kind", "ranks", "evidence"),
    [
        (tensors([-1, -2], [-3.001]), S, "value", [1], WrongTensor),
        (tensors([-1], [-2, -3]), S, "shape", [0, 1], WrongTensor),
        (tensors([-1, -2, -3], [-1, -2, 3]), B, "replica", [1], ReplicaMismatch),
        (tensors([-1, -2, -3], [-1, -2, -3]), P, "value", [0, 1], WrongTensor),
        ([-X[:2], -X[2:].double()], S, "dtype", [1], WrongTensor),
    ],
)
def test_wrong_shards_name_their_ranks_and_come_with_evidence(held, layout, kind, ranks, evidence):
    [proven] = judged(torch.neg, X, S, held, layout).findings
    assert (proven.finding.kind, proven.finding.op, proven.finding.ranks) == (kind, "torch.neg", ranks)
    assert (type(proven.evidence), proven.evidence.key, proven.blamed) == (evidence, "x1", 1)


@pytest.mark.parametrize(("total", "kinds"), [(0.0, []), (100.0, ["value"])])
def test_cancellation_excuses_only_what_rounding_can_do(total, kinds):
    given = torch.tensor([1e6, -1e6, 0.01, 0.02])
    verdict = judged(torch.sum, given, S, tensors(total, total), B)
    assert [each.finding.kind for each in verdict.findings] == kinds


@pytest.mark.parametrize(("raisers", "kind"), [([0, 1], "error"), ([1], "desync")])
def test_an_error_on_some_ranks_is_a_desync(raisers, kind):
    events = [(rank, Event(1, "raised", "KeyError: 3", "KeyError")) for rank in raisers]
    [proven] = judged(torch.neg, X, S, tensors([-1, -2], [-3]), S, events).findings
    assert (proven.finding.kind, proven.finding.ranks, proven.evidence) == (kind, raisers, Evidence())


def test_evidence_reaches_rank_0_from_another_rank():
    evidence = WrongRequiresGrad(key="x1")
    events = [(1, Event(1, "gradient", "no graph", evidence=evidence))]
    [proven] = judged(torch.neg, X, S, tensors([-1, -2], [-3]), S, events).findings
    assert (proven.finding.ranks, proven.evidence) == ([1], evidence)


AXES = st.sampled_from([B, S, sbp.split(1), Sbp("split", 0, stripes=2), Sbp("split", 1, stripes=3)])


@given(st.lists(AXES, min_size=3, max_size=3), st.integers(0, 7), st.integers(0, 7), st.booleans())
def test_assembly_undoes_any_split(axes, rows, columns, balanced):
    mesh = Placement("cpu", torch.arange(12).flip(0).view(2, 3, 2).tolist())
    layout, whole = Layout(mesh, tuple(axes), balanced), torch.arange(rows * columns).view(rows, columns)
    held = {rank: shard(whole, layout.indices(whole.shape, rank)) for rank in range(12)}
    pieces = {rank: Piece(local, (rows, columns), whole.dtype, layout) for rank, local in held.items()}
    assembled = assemble(pieces, Strictness())
    assert torch.equal(assembled.value, whole)
    for rank in held:
        numbers = shard(assembled.shard_numbers(), layout.indices(whole.shape, rank))
        assert (numbers == layout.index_along("split", rank)).all()
