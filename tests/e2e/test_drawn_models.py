"""`check_model` in an `@autotest` body: its cases are drawn, and its findings shrink."""

import pytest
from harness import run_pytest


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_pytest(tmp_path_factory.mktemp("drawn"), "drawn_models")


def test_a_right_plan_passes_with_drawn_sizes_masks_and_options(run):
    test = run.test("test_right_plan")
    assert (test["outcome"], test["cases"]["checked"]) == ("passed", 4), run.output
    assert all(model["compared_elements"] for model in test["models"])


def test_an_odd_length_is_found_by_a_test_that_names_none(run):
    finding = run.finding("test_sequence_parallelism")
    assert (finding["kind"], finding["op"], finding["inputs"][0]["shape"]) == ("desync", "2", [1, 1, 4])


def test_a_finding_shrinks_to_the_smallest_batch_and_model_and_replays(run):
    name = "test_fault_in_the_last_layer"
    finding = run.finding(name)
    assert (finding["op"], finding["inputs"][0]["shape"], finding["reproduces"]) == ("0", [4, 2], True)
    assert [model["elements"] for model in run.test(name)["models"] if not model["passed"]] == [6]
    again = run_pytest(run.folder, None, f"--autotest-replay={finding['replay']}", "--autotest-json=2.json")
    assert again.status == 1 and "Sequential has 6 elements in this case" in again.output


def test_a_case_that_cannot_be_checked_is_rejected(run):
    test = run.test("test_cases_that_do_not_fit")
    reasons = " ".join(test["unchecked_because"])
    assert (test["outcome"], test["cases"]["checked"]) == ("passed", 2)
    assert "cannot share evenly" in reasons and "the plain model raised" in reasons


def test_drawing_while_a_side_runs_is_a_mistake(run):
    assert run.test("test_drawing_in_the_plan")["outcome"] == "failed"
    assert "has drawn a value while it ran" in run.output
