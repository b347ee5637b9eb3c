"""The report says what became of each call, and shows each wrong tensor."""

import json

import pytest
from harness import run_pytest


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_pytest(tmp_path_factory.mktemp("counted"), "counted")


def calls(run, name, table="calls"):
    counts = run.test(name)[table]
    return {op.rpartition(".")[2]: row for op, row in counts.items() if op != "torch.autograd.backward"}


EXPECTED = {
    "right": {"sin": {"even": {"right": 2, "with_gradient": 2}}, "cos": {"uneven": {"right": 2}}},
    "rejected": {},
    "downstream": {"sin": {"broadcast": {"right": 2}}, "same": {"broadcast": {"loud": 2}}},
    "refused": {"same": {"broadcast": {"unsupported": 2}}},
    "wrong_gradient": {"same": {"broadcast": {"silent": 2}}, "sin": {"broadcast": {"right": 2}}},
    "refused_backward": {"same": {"broadcast": {"right": 2}}},
}
BACKWARD = {
    "right": {"sin": {"even": {"right": 2}}},
    "wrong_gradient": {"same": {"broadcast": {"silent": 2}}},
    "refused_backward": {"same": {"broadcast": {"unsupported": 2}}},
}


@pytest.mark.parametrize("name", EXPECTED)
def test_only_compared_calls_are_right(run, name):
    assert calls(run, f"test_{name}") == EXPECTED[name]
    assert calls(run, f"test_{name}", "backward_calls") == BACKWARD.get(name, {})


def test_a_large_tensor_is_shown_around_its_worst_element(run):
    picture = run.finding("test_large")["picture"]
    assert (picture["shape"], picture["window"]) == ([100, 50], [[92, 100], [42, 50]])
    assert (picture["worst"], picture["wrong"], picture["wrong_count"]) == ([99, 49], [63], 1)
    assert picture["actual"][63] == "nan" != picture["expected"][63]
    assert picture["actual"][:63] == picture["expected"][:63]
    assert [len(each["holds"][0]) for each in picture["ranks"]] == [0, 8]
    json.dumps(run.report, allow_nan=False)


def test_replicas_are_shown_each_on_its_own(run):
    picture = run.finding("test_replica")["picture"]
    assert picture["wrong"] == [3]
    assert [each["values"][3] for each in picture["ranks"]] == [picture["expected"][3], "nan"]


def test_a_wrong_shape_is_shown_for_each_rank(run):
    ranks = run.finding("test_local_shape")["picture"]["ranks"]
    assert [(each["due_shape"], each["actual_shape"]) for each in ranks] == [
        ([2, 3], [2, 3]),
        ([2, 3], [1, 3]),
    ]
