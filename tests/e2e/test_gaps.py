"""A run says what it did not compare, and calls only a refusal unsupported."""

import re

import pytest
from harness import CASES, run_pytest

NAMES = re.findall(r"^(?:def )?(test_\w+)", (CASES / "gaps.py").read_text(), re.MULTILINE)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_pytest(tmp_path_factory.mktemp("gaps"), "gaps")


def warning(run, name):
    found = re.search(rf"^test_gaps.py::{name}\n(.*?)\n\n", run.output, re.MULTILINE | re.DOTALL)
    return found and found[1]


def failure(run, name):
    return re.search(rf"_ {name} _+\n(.*?)\n[_=]{{2}}", run.output, re.DOTALL)[1]


def counted(counts):
    return {key: count for key, count in counts.items() if count}


@pytest.mark.parametrize(
    ("name", "backward"),
    [
        ("test_gradient_compared", {"checked": 2}),
        ("test_own_backward", {"checked": 2}),
        ("test_backward_inside_a_dual_call", {"checked": 2}),
        ("test_drawn_tensor", {"checked": 2}),
        ("test_forward_only", {}),
        ("test_inputs_need_no_gradient", {}),
    ],
)
def test_nothing_is_missing(run, name, backward):
    test = run.test(name)
    assert (test["outcome"], counted(test["backward"]), test["without_gradient"]) == ("passed", backward, [])
    assert not warning(run, name)


@pytest.mark.parametrize(
    ("name", "state", "why"),
    [
        ("test_reference_backward_raises", "not_compared", "the reference's backward raised RuntimeError"),
        ("test_returns_nothing", "not_compared", "the body returned nothing"),
        ("test_returns_a_number", "not_compared", "of type int that holds no dual tensor"),
        ("test_returns_detached", "not_compared", "no returned tensor requires a gradient"),
        ("test_backward_declined", "unsupported", "the target declined double in backward"),
    ],
)
def test_a_missing_gradient_is_told_everywhere(run, name, state, why):
    test = run.test(name)
    assert (test["outcome"], counted(test["cases"])) == ("passed", {"checked": 2})
    assert (counted(test["backward"]), test["without_gradient"]) == ({state: 2}, [name])
    [reason] = test["backward_unchecked_because"]
    assert why in reason
    told = warning(run, name)
    assert "no gradient was compared" in told and why in told
    assert f"  test_gaps.py::{name}: {reason}" in run.output.partition("no gradient was compared in")[2]


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("test_required_and_declined", "the target declined"),
        ("test_required_and_nothing_returned", "returned nothing"),
        ("test_required_and_reference_raises", "backward raised"),
        ("test_required_of_each_helper", "helper_without_gradient has auto_backward=True"),
    ],
)
def test_a_required_gradient_fails_the_test(run, name, why):
    assert (run.test(name)["outcome"], run.findings(name)) == ("failed", [])
    assert failure(run, name).startswith("no gradient was compared")
    assert why in failure(run, name)


def test_a_call_behind_a_detach_has_no_gradient_compared(run):
    backward = run.test("test_detached_on_the_way")["backward_calls"]
    assert backward["torch.cos"] == {"even": {"right": 2}}
    assert "torch.sin" not in backward


@pytest.mark.parametrize("name", ["", "_after_making_arguments", "_in_a_global_test"])
def test_a_caught_error_is_no_comparison(run, name):
    test = run.test(f"test_caught{name}")
    assert (test["outcome"], test["cases"]["checked"]) == ("failed", 0)
    assert "the body caught the reference's error" in failure(run, f"test_caught{name}")


def test_an_op_that_was_always_rejected_is_named(run):
    test = run.test("test_caught_beside_a_compared_call")
    assert (test["outcome"], list(test["never_compared"])) == ("skipped", ["torch.Tensor.view"])
    assert "torch.Tensor.view was never compared" in test["skipped_because"]


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("test_declined_")])
def test_a_refusal_is_unsupported(run, name):
    assert (counted(run.test(name)["cases"]), run.findings(name)) == ({"unsupported": 1}, [])
    assert run.test(name)["outcome"] == "skipped"


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("test_error_")])
def test_an_error_on_the_way_is_a_finding(run, name):
    assert (run.finding(name)["kind"], run.test(name)["cases"]["unsupported"]) == ("error", 0)
