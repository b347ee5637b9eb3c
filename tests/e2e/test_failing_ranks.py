"""Whatever one rank does, the run names it, goes on and ends: under each launcher, and on a 2x2 mesh."""

from xml.etree import ElementTree

import pytest
from harness import LAUNCHERS, clean_env, leftovers, run_pytest

KINDS = {
    "exception": "desync",
    "segfault": "crash",
    "clean_exit": "crash",
    "kill": "crash",
    "sleep": "hang",
    "loop_holding_the_gil": "hang",
    "other_kind": "desync",
    "other_size": "desync",
    "other_dtype": "desync",
    "other_reduce_op": "desync",
    "no_collective": "desync",
}


@pytest.fixture(scope="module", params=[*LAUNCHERS, "2x2"])
def run(request, tmp_path_factory):
    folder, arguments = tmp_path_factory.mktemp("faults"), ("--autotest-timeout=3", "--junitxml=junit.xml")
    if request.param == "2x2":
        return run_pytest(folder, "faults", *arguments, ranks=4, env=clean_env(TWO_AXES="1"))
    return run_pytest(folder, "faults", *arguments, launcher=request.param)


def last(run):
    return run.report["world_size"] - 1


@pytest.mark.parametrize("fault", KINDS)
def test_fault_becomes_one_finding(run, fault):
    finding = run.finding(f"test_fault[{fault}]")
    assert (finding["kind"], finding["op"]) == (KINDS[fault], "double")
    # Of two ranks that enter different collectives, either may be the wrong one.
    both = fault.startswith(("other", "no_"))
    assert finding["ranks"] == ([last(run) - 1, last(run)] if both else [last(run)])
    assert finding["inputs"][0]["shape"] == [3, 2]
    assert run.test(f"test_fault[{fault}]")["cases"]["checked"] == 3


@pytest.mark.parametrize("fault", ["sleep", "loop_holding_the_gil"])
def test_a_hang_shows_who_is_stuck_and_who_waits(run, fault):
    stuck, _, waiting = run.finding(f"test_fault[{fault}]")["message"].partition("rank 0 is waiting")
    assert f"rank {last(run)} is stuck" in stuck and f" in {fault}" in stuck
    assert "File " in waiting and "stuck" not in waiting


def test_findings_before_a_crash_are_kept(run):
    for name in ("test_finding_before_a_crash", "test_crash_in_the_body"):
        assert [each["kind"] for each in run.findings(name)] == ["value", "crash"]


@pytest.mark.parametrize("name", ["test_exception_while_a_peer_receives", "test_exception_in_the_body"])
def test_an_exception_outside_a_collective_is_no_hang(run, name):
    finding = run.finding(name)
    assert (finding["kind"], finding["ranks"]) == ("desync", [last(run)])
    assert "planted" in finding["message"]


def test_a_crash_in_a_fixture_is_reported(run):
    finding = run.finding("test_crash_in_a_fixture")
    assert (finding["kind"], finding["ranks"]) == ("crash", [last(run)])


def test_the_output_of_a_crashed_rank_is_kept(run):
    assert f"before a crash (rank {last(run)})" in run.output and "last words" in run.output


def test_the_run_goes_on_and_tells_the_truth(run):
    assert run.test("test_slow_import")["outcome"] == run.test("test_afterwards")["outcome"] == "passed"
    assert run.status == 1
    suite = ElementTree.parse(run.folder / "junit.xml").find("testsuite").attrib
    assert (suite["tests"], suite["failures"], suite["errors"]) == ("18", "15", "1")
    assert leftovers(run.folder) == []
