"""What the core does for a target that differs from DTensor, without that target's framework."""

import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch

from autotest import Placement, sbp
from autotest._adapters import find_target
from autotest._oracle.evidence.trace import piece_from_json, piece_to_json
from autotest.placement import Layout, balanced_chunk
from autotest.targets._conditions import lacks_only, untied
from autotest.targets.protocol import Piece, holdable


def test_balanced_shards_are_those_of_tensor_split():
    for size in range(10):
        for count in range(1, 6):
            due = [part.tolist() for part in torch.arange(size).tensor_split(count)]
            assert [list(balanced_chunk(range(size), count, at)) for at in range(count)] == due


def test_the_judge_learns_how_shards_are_sized():
    layout = Layout(Placement("cpu", [0, 1, 2]), (sbp.split(0),), balanced=True)
    piece = piece_from_json(piece_to_json(Piece(torch.ones(1), (4,), torch.float32, layout)))
    assert [len(piece.layout.indices((4,), rank)[0]) for rank in range(3)] == [2, 1, 1]


@pytest.mark.parametrize(
    ("size", "kept"), [(0, [True, True]), (1, [False, False]), (3, [True, False]), (4, [True, True])]
)
def test_a_split_with_an_empty_shard_becomes_broadcast(size, kept):
    layout = Layout(Placement("cpu", [[0, 1], [2, 3]]), (sbp.split(0),) * 2)
    assert holdable(SimpleNamespace(empty_shards=True, stripes=False), layout, (size,)) == layout
    axes = holdable(SimpleNamespace(empty_shards=False, stripes=False), layout, (size,)).sbp
    assert axes == tuple(sbp.split(0) if each else sbp.broadcast for each in kept)


def test_conditions():
    like = torch.ones(2, 3)
    assert lacks_only(torch.ones(2), like, [-1]) and lacks_only(torch.ones(2, 1), like, [1])
    assert not lacks_only(torch.ones(1, 1), like, [1]) and not lacks_only(like, like, [0])
    assert untied(torch.tensor([[1, 2], [1, 3]]), 1) and not untied(torch.tensor([[1, 2], [1, 3]]), 0)


def test_missing_oneflow_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "oneflow", None)
    with pytest.raises(ValueError, match="launch/oneflow"):
        find_target("oneflow")


def test_oneflow_that_a_test_file_has_imported_is_refused(monkeypatch):
    imported = ModuleType("oneflow")
    imported.__spec__ = SimpleNamespace()
    monkeypatch.setitem(sys.modules, "oneflow", imported)
    monkeypatch.delitem(sys.modules, "autotest._adapters.oneflow.adapter", raising=False)
    with pytest.raises(ValueError, match="import it inside the functions"):
        find_target("oneflow")


def test_a_target_without_stripes_gets_none():
    layout = Layout(Placement("cpu", [0, 1]), (sbp.split(0, stripes=2),))
    assert holdable(SimpleNamespace(empty_shards=True, stripes=True), layout, (8,)) == layout
    assert holdable(SimpleNamespace(empty_shards=True, stripes=False), layout, (8,)).sbp == (sbp.split(0),)
