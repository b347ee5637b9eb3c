"""pytest as people use it, with the same results under every launcher."""

import json
import re
import subprocess
from xml.etree import ElementTree

import pytest
from harness import LAUNCHERS, clean_env, command, finish, run_pytest, start, write_test

OUTCOMES = {
    "test_fixtures": "passed",
    "test_draws": "passed",
    "test_prints": "failed",
    "test_skip_on_one_rank": "skipped",
    "test_skip_in_a_fixture_on_one_rank": "skipped",
    "test_xfail_on_one_rank": "xfailed",
    "test_marked_xfail": "xfailed",
    "test_fixture_fails_on_one_rank": "failed",
    "test_needs_more_ranks": "skipped",
    **{f"test_parameters_from_a_set[{word}]": "passed" for word in ("one", "two", "three")},
    "test_method": "passed",
    "test_subtests": "failed",
    "test_compares_nothing": "failed",
    "test_always_rejected": "failed",
    "test_mostly_rejected": "passed",
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    arguments = ("--junitxml=junit.xml", "--basetemp=temp", "--cov=.", "--cov-report=json")
    return {
        each: run_pytest(tmp_path_factory.mktemp(each), "everyday", *arguments, launcher=each, cold=True)
        for each in LAUNCHERS
    }


@pytest.fixture(params=LAUNCHERS)
def run(request, runs):
    return runs[request.param]


def lines(run, name):
    return (run.folder / f"{name}.log").read_text().splitlines()


def test_outcomes(run):
    assert {test["id"].rpartition("::")[2]: test["outcome"] for test in run.report["tests"]} == OUTCOMES
    assert run.status == 1
    assert run.output.count("test session starts") == run.output.count("short test summary info") == 1


def test_fixtures_run_once_on_each_rank(run):
    assert sorted(lines(run, "session")) == ["down 0", "down 1", "up 0", "up 1"]
    assert sorted(lines(run, "function")) == [
        "test_draws 0",
        "test_draws 1",
        "test_fixtures 0",
        "test_fixtures 1",
    ]
    paths = set(lines(run, "tmp_path"))
    assert len(paths) == 2 and all(path.startswith(str(run.folder / "temp")) for path in paths)


def test_undecorated_tests_run_once_or_on_every_rank(runs):
    for launcher, run in runs.items():
        assert sorted(lines(run, "undecorated")) == (["None"] if launcher == "plain" else ["0", "1"])
        assert lines(run, "single_rank") == ["once"]
        assert ("test_undecorated_fails_on_rank_1 - [rank 1]" in run.output) == (launcher != "plain")


def test_junit_file(run):
    cases = {
        case.get("name"): [each.tag for each in case]
        for case in ElementTree.parse(run.folder / "junit.xml").iter("testcase")
    }
    assert cases["test_fixtures"] == []
    assert cases["test_prints"] == cases["test_helper_outside_a_decorated_test"] == ["failure"]
    assert cases["test_fixture_fails_on_one_rank"] == ["error"]
    assert cases["test_skip_on_one_rank"] == ["skipped"]


def test_output_is_labelled_by_rank(run):
    for rank in (0, 1):
        assert re.search(rf"Captured stdout call \(rank {rank}\) -+\nhello from {rank}", run.output)
        assert re.search(rf"Captured log call \(rank {rank}\) -+\n.*logged by {rank}", run.output)


def test_messages(run):
    for text in (
        "nothing was compared, so the test cannot pass: 0 checked, 60 rejected",
        "60 x the reference raised RuntimeError: The size of tensor a",
        "the body made no dual call",
        "under half of the cases were checked",
        "UserWarning: the test's own",
        "Put @globaltest on the test that calls it",
        "the failure above was on rank 1 of 2",
    ):
        assert text in run.output


def test_coverage_includes_what_only_one_worker_ran(run):
    source = (run.folder / "test_everyday.py").read_text().splitlines()
    executed = json.loads((run.folder / "coverage.json").read_text())["files"]["test_everyday.py"][
        "executed_lines"
    ]
    assert source.index('        pytest.xfail("not here")') + 1 in executed


def test_same_cases_on_every_rank_under_every_launcher(runs):
    draws = {tuple(lines(run, f"draws{rank}")) for run in runs.values() for rank in (0, 1)}
    assert len(draws) == 1 and len(set(draws.pop())) == 8


def test_same_cases_whichever_tests_are_selected(runs, tmp_path):
    alone = run_pytest(tmp_path, "everyday", "-k", "test_draws", "--autotest-cases=5")
    assert lines(alone, "draws0") == lines(runs["plain"], "draws0")[:5]
    (tmp_path / "draws0.log").unlink()
    other = run_pytest(tmp_path, "everyday", "-k", "test_draws", "--autotest-seed=random")
    assert other.report["seed"] != 0 and set(lines(other, "draws0")).isdisjoint(
        lines(runs["plain"], "draws0")
    )


def test_stop_at_the_first_failure_and_run_it_again(tmp_path):
    first = run_pytest(tmp_path, "everyday", "-x", "-k", "not undecorated", launcher="torchrun")
    assert [test["outcome"] for test in first.report["tests"]] == ["passed", "passed", "failed"]
    assert sorted(lines(first, "session")) == ["down 0", "down 1", "up 0", "up 1"]
    again = run_pytest(tmp_path, None, "--lf", "-s", launcher="torchrun")
    assert [test["id"] for test in again.report["tests"]] == ["test_everyday.py::test_prints"]
    assert "Captured stdout" not in again.output and "hello from 1" in again.output


SIMPLE = """
import os
import pytest
import torch.distributed as dist
from autotest import autotest, random_tensor, torch
{start}
@pytest.mark.parametrize("name", [{name}])
@autotest(n=2)
def test_it(name):
    x = random_tensor(2) * 2
    {body}
    return x
"""


def simple(start="", name='"same"', body=""):
    return SIMPLE.format(start=start, name=name, body=body)


def test_ranks_that_collect_different_tests(tmp_path):
    run = run_pytest(tmp_path, simple(name='"of_" + os.environ["RANK"]'), launcher="torchrun")
    assert run.status != 0
    assert "on rank 1 but not on rank 0: test_it.py::test_it[of_1]" in run.output


def test_a_collection_error_on_one_rank(tmp_path):
    run = run_pytest(tmp_path, simple('assert os.environ["PMI_RANK"] == "0", "planted"'), launcher="mpiexec")
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert "rank 1 failed on test_it.py" in run.output and "planted" in run.output


def test_a_module_that_starts_threads_on_import_is_not_forked(tmp_path):
    threads = "torch.set_num_threads(2); torch.ones(2000, 2000).exp().sum(); IMPORTER = os.getpid()"
    crash_once = "if dist.get_rank() and not os.path.exists('crashed'): open('crashed', 'w'); os._exit(0)"
    body = f"assert IMPORTER == os.getpid()\n    {crash_once}"
    run = run_pytest(tmp_path, simple(threads, '"first", "second"', body), "--cov=.")
    assert run.finding("test_it[first]")["reproduces"] is False
    assert "did not reproduce" in run.output
    assert run.test("test_it[second]")["outcome"] == "passed"


def test_pdb_on_a_chosen_rank(tmp_path):
    write_test(tmp_path, simple(body="breakpoint()"))
    line = command("torchrun", 2, "--autotest-pdb=1", "--autotest-cases=1")
    run = finish(
        start(line, tmp_path, stdin=subprocess.PIPE), tmp_path, typed="p 'I am', dist.get_rank()\nc\n"
    )
    assert "('I am', 1)" in run.output and "1 passed" in run.output


def test_xdist_is_refused(tmp_path):
    run = run_pytest(tmp_path, simple(), "-n", "1", launcher="bare")
    assert run.status == 1 and "does not run under pytest-xdist" in run.output


@pytest.mark.parametrize(
    "option",
    ["ranks=0", "seed=soon", "cases=-1", "timeout=nan", "target=nope", "device=tpu", "replay=abc", "pdb=2"],
)
def test_a_bad_option_is_named(tmp_path, option):
    run = run_pytest(tmp_path, simple(), f"--autotest-{option}", launcher="bare")
    assert run.status == pytest.ExitCode.USAGE_ERROR and f"--autotest-{option}: " in run.output


def test_no_gpu(tmp_path):
    run = run_pytest(tmp_path, simple(), "--autotest-device=cuda", env=clean_env(CUDA_VISIBLE_DEVICES=""))
    assert run.status == 1 and "the run's device is cuda, but torch" in run.output


INNOCENT = """
import sys, psutil
def test_it():
    assert not {"torch", "numpy", "mpi4py"} & set(sys.modules)
    assert psutil.Process().children() == []
"""


@pytest.mark.parametrize(("launcher", "reports"), [("bare", 1), ("mpiexec", 2)])
def test_a_project_without_autotest_pays_nothing(tmp_path, launcher, reports):
    write_test(tmp_path, INNOCENT)
    run = finish(start(command(launcher, 2, "--no-header"), tmp_path, cold=True), tmp_path)
    assert run.status == 0, run.output
    assert run.output.count("1 passed") == reports and "autotest" not in run.output


KNOWN = """
from autotest import autotest, dual, random_tensor

def double(x):
    return x * 2

def wrong_when_split(x):
    return x * 2 + int(x.placements[0].is_shard())

@autotest(n=5)
def test_it():
    return dual(double, wrong_when_split)(random_tensor(1))
"""
ENTRY = '# my own words\n[[finding]]\nop = "double"\nkind = "{}"\nlayout = "even"\nreason = "by design"\n'


def test_known_findings(tmp_path):
    known = tmp_path / "known.toml"
    known.write_text(ENTRY.format("value") + ENTRY.format("shape"))
    before = known.read_text()
    first = run_pytest(tmp_path, KNOWN, "--autotest-known=known.toml", "--autotest-write-known")
    assert first.test("test_it")["outcome"] == "failed"
    assert {each["known"] for each in first.findings("test_it")} == {True, False}
    assert re.search(r"did not reproduce.*\n  entry 2 \(double, shape\)\n(?!  entry)", first.output)
    assert known.read_text().startswith(before)
    second = run_pytest(tmp_path, None, "--autotest-known=known.toml")
    assert second.status == 0 and second.test("test_it")["outcome"] == "xfailed"
    known.write_text(ENTRY.format("valeu"))
    third = run_pytest(tmp_path, None, "--autotest-known=known.toml")
    assert "known.toml: entry 1 (double): unknown kind 'valeu'; did you mean 'value'?" in third.output
