"""Whatever a dual call returns, changes or raises is compared, refused, or reported as not compared."""

import shutil

import pytest
from harness import CASES, run_pytest, run_scripts, write_test

# The tests that neither have a target named `*_wrong` nor pass.
FAIL_OTHERWISE = ("test_lost_graph", "test_raising", "test_exit", "test_never_runs", "test_opaque_result")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calls")
    shutil.copy(CASES / "call_tools.py", folder)
    for topic in ("changing", "returning", "on_attributes", "on_gradients", "raising"):
        write_test(folder, f"calls_{topic}")
    return run_pytest(folder, None)


def named(run, *starts):
    tests = {test["id"].partition("::")[2]: test for test in run.report["tests"]}
    return {name: test for name, test in tests.items() if name.startswith(starts or "")}


def test_sound_targets_pass(run):
    sound = {
        name: test["outcome"]
        for name, test in named(run).items()
        if "_wrong" not in name and not name.startswith(FAIL_OTHERWISE)
    }
    assert len(sound) >= 30 and sound == dict.fromkeys(sound, "passed"), run.output


def test_each_wrong_target_is_a_silent_finding(run):
    wrong = {name: test["findings"] for name, test in named(run).items() if "_wrong" in name}
    silent = {"value", "shape", "gradient"}
    missed = [name for name, found in wrong.items() if not found or {each["kind"] for each in found} - silent]
    assert len(wrong) >= 45 and not missed, run.output


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("test_dict[tensor_wrong]", "value", "args[1]['m'] after the call is wrong"),
        ("test_dict[gradient_wrong]", "gradient", "in backward"),
        ("test_result[norm_wrong]", "value", "the result.norm, a Python number: expected 2.0, actual 3.0"),
        ("test_state[Count_wrong-last]", "value", "self.count after the call"),
        ("test_iterators[shorter_wrong]", "shape", "the result['map']: expected 1 items, actual 0"),
        ("test_attributes_reach_both_sides[accumulate_wrong]", "value", "args[0].main_grad after the call"),
        ("test_graph_that_should_end[attached_wrong]", "gradient", "expected requires_grad=False"),
        ("test_lost_graph[False]", "gradient", "expected requires_grad=True"),
        ("test_lost_graph[True]", "gradient", "expected requires_grad=True"),
        ("test_exit", "error", "the target raised SystemExit: 0"),
    ],
)
def test_a_finding_names_the_part(run, name, kind, words):
    finding = run.finding(name)
    assert finding["kind"] == kind and words in finding["message"]


def test_anything_that_the_target_raises_is_a_finding_in_either_pass(run):
    raising = named(run, "test_raising")
    for name, test in raising.items():
        found = sorted((each["kind"], each["in_backward"]) for each in test["findings"])
        assert (test["outcome"], found) == ("failed", [("error", False), ("error", True)]), name
    assert len(raising) == 10


def test_a_body_that_would_never_run_is_an_error(run):
    assert [test["outcome"] for test in named(run, "test_never_runs").values()] == ["failed"] * 3
    assert run.output.count("would never run its body") >= 3


def test_a_result_that_cannot_be_opened_is_refused(run):
    assert run.test("test_opaque_result_is_refused")["outcome"] == "failed"
    assert "whose contents cannot be compared; return what it holds" in run.output


@pytest.mark.parametrize(
    ("name", "words"),
    [("test_other_code_is_reported", "a different callable"), ("test_endless[endless]", "after its first")],
)
def test_what_is_left_out_is_reported(run, name, words):
    [what] = run.test(name)["left_out"]
    assert words in what and f"{name}: {what}" in run.output and f"not compared: {what}" in run.output
    assert not run.test("test_dict[momentum_rounded]")["left_out"]


def test_each_script_fails_on_its_fault(run):
    paths = [each["repro"] for test in run.report["tests"] for each in test["findings"] if each["repro"]]
    endings = dict(zip(paths, run_scripts(run.folder / path for path in paths), strict=True))
    due = ("AssertionError", "AttributeError: 'Result' object has no attribute", "RuntimeError: the target")
    assert len(paths) >= 40
    assert not {path: ending for path, ending in endings.items() if not (ending or "").startswith(due)}
