"""`autotest sweep`, on a user's ops with planted faults and on torch's own."""

import os
import pty
import re
import shlex
import shutil
import signal
import termios
from importlib.metadata import version

import pytest
from harness import BIN, CASES, finish, leftovers, run_command, run_scripts, run_warm, start, wait_for

OWN = ("--ops-from=own_ops.py", "--cases=30")


def with_own_ops(folder):
    shutil.copy(CASES / "own_ops.py", folder)
    return folder


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """It is interrupted in its third op, and then started again."""
    folder = with_own_ops(tmp_path_factory.mktemp("own"))
    (folder / "hold").touch()
    process = start([BIN / "autotest", "sweep", *OWN, "--out=."], folder, cold=True)
    wait_for(folder / "reached", process)
    process.send_signal(signal.SIGINT)
    interrupted = finish(process, folder, 60)
    partial, left = interrupted.report, leftovers(folder)
    (folder / "hold").unlink()
    return run_command(folder, "sweep", *OWN), interrupted, partial, left


def test_an_interrupted_run_reports_and_resumes(own):
    run, interrupted, partial, left = own
    assert (interrupted.status, partial["complete"], left) == (130, False, [])
    assert [each["id"] for each in partial["tests"]] == ["doubled", "wrong_when_even"]
    assert "resuming after 2 of 7 ops" in run.output
    assert "[1/7 ops]" not in run.output
    assert run.report["tests"][:2] == partial["tests"]
    assert (run.status, run.report["complete"], len(run.report["tests"])) == (1, True, 7)
    assert not list(run.folder.glob(".unfinished*"))
    assert "wrong_with_an_option" in (run.folder / "report.html").read_text()


def test_a_right_op_passes_in_every_kind_of_layout(own):
    entry = own[0].test("doubled")
    assert (entry["outcome"], entry["cases"]["checked"]) == ("passed", 30)
    assert all(entry["layouts"].values())


def test_sizes_and_optional_arguments_vary(own):
    even, option = (own[0].findings(name)[0] for name in ("wrong_when_even", "wrong_with_an_option"))
    assert (even["kind"], even["inputs"][0]["shape"]) == ("value", [2])
    assert "halve=True" in option["call"]
    assert all(error.startswith("AssertionError") for error in run_scripts([even["repro"], option["repro"]]))


def test_a_crash_costs_one_case(own):
    crash = own[0].finding("crashing")
    assert (crash["kind"], crash["ranks"]) == ("crash", [1])
    assert own[0].test("crashing")["cases"]["checked"] == 30


def test_a_crash_of_the_reference_is_not_the_targets(own):
    entry = own[0].test("crashing_the_reference")
    assert (entry["outcome"], entry["cases"]["checked"]) == ("passed", 30)
    assert "the reference itself ended in a crash" in entry["unchecked_because"]


def test_a_broken_sample_function_fails_its_op_alone(own):
    assert "a mistake in the sample function" in own[0].finding("broken")["message"]


def test_the_replay_line_runs_the_one_case(own):
    line = re.search(r"value finding in wrong_when_even.*?replay: +([^\n]*)", own[0].output, re.S)[1]
    program, *arguments = shlex.split(line)
    again = finish(start([BIN / program, *arguments], own[0].folder), own[0].folder / "replay")
    [entry] = again.report["tests"]
    assert entry["cases"]["checked"] == 1
    assert entry["findings"][0]["message"] == own[0].findings("wrong_when_even")[0]["message"]


def test_a_shard_under_torchrun_with_known_findings(own, tmp_path):
    entry = '[[finding]]\nop = "wrong_when_even"\nkind = "{}"\nlayout = "*"\nreason = "planted"\n'
    (tmp_path / "known.toml").write_text(entry.format("value") + entry.format("gradient"))
    arguments = ("doubled", "wrong_*", *OWN, "--shard=2/2", "--known=known.toml")
    run = run_command(with_own_ops(tmp_path), "sweep", *arguments, launcher="torchrun")
    assert run.status == 0, run.output
    [entry] = run.report["tests"]
    assert (entry["id"], entry["outcome"]) == ("wrong_when_even", "xfailed")
    assert entry["layouts"] == own[0].test("wrong_when_even")["layouts"]
    assert run.output.count("findings: 0 new") == 1


def test_a_bug_of_ours_on_one_rank_is_no_finding(tmp_path):
    with (with_own_ops(tmp_path) / "own_ops.py").open("a") as file:
        file.write("\nfrom autotest._engine.case import settle\n\nsettle.judge = None\n")
    run = run_command(tmp_path, "sweep", "wrong_when_even", *OWN)
    assert run.status == 1 and "error: in wrong_when_even, autotest itself failed" in run.output
    entry = run.test("wrong_when_even")
    assert (entry["outcome"], entry["findings"]) == ("failed", []) and "TypeError" in entry["stopped_because"]


def test_a_terminal_gets_a_bar_and_modules_come_on_request(tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    line = [BIN / "autotest", "sweep", "nn.Linear", "arange", "--modules", "--cases=6", "--out=."]
    run_warm(line, cwd=tmp_path, stdout=theirs, timeout=300)
    shown = os.read(ours, 1 << 16).decode()
    assert "0%|" in shown
    assert "[1/2 ops]" not in shown
    report = (tmp_path / "report.json").read_text()
    assert '"torch.nn.functional.linear"' in report
    assert '"outcome": "skipped"' in report


ROWS = {
    "nn.functional.mse_loss": ("gradient", "torch.nn.functional.mse_loss"),
    "nn.functional.cross_entropy": ("value", "torch.nn.functional.cross_entropy"),
    "matmul": ("shape", "torch.matmul"),
    "nn.functional.conv1d": ("shape", "torch.nn.functional.conv1d"),
    "item": ("value", "torch.Tensor.item"),
    "nn.functional.batch_norm": ("value", "torch.nn.functional.batch_norm"),
    "index_add": ("shape", "torch.index_add_"),
    "topk": ("shape", "torch.topk"),
    "argmax": ("value", "torch.argmax"),
    "max": ("value", "torch.max"),
    "fill": ("value", "torch.fill_"),
    "add": ("dtype", "torch.add"),
    "linalg.vector_norm": ("value", "torch.linalg.vector_norm"),
    "bernoulli": ("random", "torch.bernoulli"),
    "unflatten": ("hang", "torch.unflatten"),
}
# A sweep meets the first group's bugs within 5 cases, topk's in case 16 and unflatten's in case 35.
EARLY = (
    "nn.functional.mse_loss",
    "nn.functional.conv1d",
    "nn.functional.batch_norm",
    "item",
    "fill",
    "add",
    "bernoulli",
)
SOON = ("topk", "unflatten")
LATE = tuple(name for name in ROWS if name not in EARLY + SOON)


@pytest.mark.skipif(not version("torch").startswith("2.13."), reason="these are the bugs of torch 2.13")
@pytest.mark.parametrize(
    ("names", "options"),
    [(EARLY, ["--cases=15"]), (SOON, ["--cases=80", "--timeout=5"]), (LATE, [])],
    ids=["early", "soon", "late"],
)
def test_real_bugs_are_found_from_the_ops_names_alone(tmp_path, names, options):
    run = run_command(tmp_path, "sweep", *names, *options)
    found = {
        (test["id"], each["kind"], each["op"]) for test in run.report["tests"] for each in test["findings"]
    }
    assert found >= {(name, *ROWS[name]) for name in names}
    assert "argmax" not in names or ("argmax", "desync", "torch.argmax") in found
