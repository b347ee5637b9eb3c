"""`autotest fuzz`. The clock is read between rounds, so a tiny `--time` gives exactly one."""

import re
import shlex
from importlib.metadata import version
from pathlib import Path

import pytest
from harness import BIN, finish, run_command, run_scripts, start

pytestmark = pytest.mark.skipif(not version("torch").startswith("2.13."), reason="bugs of torch 2.13")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_command(
        tmp_path_factory.mktemp("fuzz"), "fuzz", "norm", "sum", "narrow", "zero_", "--time=0.001"
    )


def chain(run, op):
    return next(each for each in run.findings("fuzz") if (each["kind"], each["op"]) == ("value", op))


def test_bugs_that_take_two_steps_are_found_and_their_scripts_fail(run):
    assert (run.status, run.report["rounds"]) == (1, 1)
    scripts = [chain(run, op)["repro"] for op in ("torch.sum", "torch.zero_")]
    assert "norm(" in Path(scripts[0]).read_text()
    assert "narrow(" in Path(scripts[1]).read_text()
    assert all(error.startswith("AssertionError") for error in run_scripts(scripts))


def test_shrinking_removes_steps_and_the_token_replays(run):
    line = re.search(r"\nvalue finding in torch.zero_.*?replay: +([^\n]*)", run.output, re.S)[1]
    program, *arguments = shlex.split(line)
    again = finish(start([BIN / program, *arguments], run.folder), run.folder / "replay")
    assert set(again.test("fuzz")["calls"]) == {"torch.narrow", "torch.zero_"}
    assert again.finding("fuzz")["message"] == chain(run, "torch.zero_")["message"]
