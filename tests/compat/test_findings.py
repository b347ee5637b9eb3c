"""What a run in OneFlow's dialect reports about planted faults."""

import sys
from pathlib import Path

import pytest

from harness import finish, run_pytest, start

SOURCE = Path(__file__).with_name("planted.py")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_pytest(tmp_path_factory.mktemp("dialect"), SOURCE.read_text(), timeout=300)


@pytest.fixture(scope="module")
def replayed(run, tmp_path_factory):
    token = run.finding("test_helper")["replay"]
    return run_pytest(tmp_path_factory.mktemp("replay"), SOURCE.read_text(), f"--autotest-replay={token}")


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("test_terms", "value"),
        ("test_replica", "replica"),
        ("test_shape", "shape"),
        ("test_beyond_the_tolerance", "value"),
        ("test_exact", "value"),
        ("test_dtype", "dtype"),
        ("test_gradient", "gradient"),
    ],
)
def test_the_fault_is_found(run, name, kind):
    assert run.finding(name)["kind"] == kind


def test_a_helpers_finding_names_its_layout_shrinks_and_replays(run, replayed):
    finding = run.finding("test_helper")
    assert "_test_columns(placement=Placement('cpu', ranks=[0, 1]), sbp=(S(1),))" in finding["message"]
    assert [(each["shape"], each["sbp"]) for each in finding["inputs"]] == [([8, 8], ["S(1)"])]
    assert finding["repro"] and replayed.finding("test_helper")["message"] == finding["message"]


def test_the_defaults_are_oneflows_and_the_inputs_are_sharded(run):
    test = run.test("test_defaults")
    assert (test["outcome"], test["cases"]["checked"], test["shapes_only"]) == ("passed", 20, 0)
    assert all(test["layouts"][key] for key in ("even", "partial", "broadcast"))


def test_a_pass_on_shapes_alone_says_so(run):
    test = run.test("test_shapes_only")
    assert (test["outcome"], test["shapes_only"], test["calls"]) == ("passed", 2, {})
    assert "only shapes were compared, not values: 3 checked case(s) of 2 test(s)" in run.output


def test_backward_is_required_by_default(run):
    assert run.test("test_no_gradient")["outcome"] == "failed"
    assert "give auto_backward=False" in run.output


def test_what_cannot_run_is_skipped(run):
    assert "--autotest-device=cuda" in run.test("test_cuda")["skipped_because"]
    assert "a timing is not run" not in run.output


def test_compiling_follows_the_option(run, tmp_path):
    assert not any(test["compiled"] for test in run.report["tests"]) and "compiled cases" not in run.output
    asked = run_pytest(tmp_path, SOURCE.read_text(), "-k", "TestGraph", "--autotest-graph=aot_eager")
    assert asked.test("test_compiled")["compiled"] == {"aot_eager": 1}
    assert asked.test("test_never_compiled")["compiled"] == {}


def test_as_a_script_it_points_to_pytest(tmp_path):
    ran = finish(start([sys.executable, SOURCE], tmp_path), tmp_path, 120)
    assert ran.status == 1 and f"pytest {SOURCE}" in ran.output and "Traceback" not in ran.output
