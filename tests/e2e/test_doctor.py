"""`autotest doctor`, and the warning of a run that split nothing."""

import pytest
from harness import BIN, clean_env, finish, run_command, run_pytest, start

TESTS = """
from autotest import *

@autotest(n=4)
def test_drawn():
    return random_tensor(2).to_global().sin()

@autotest(n=2, auto_backward=False)
def test_broadcast():
    return random_tensor(2).to_global(sbp=sbp.broadcast).sin()
"""


def test_all_checks_pass_under_a_launcher(tmp_path):
    torchrun = [BIN / "torchrun", "--standalone", "--nproc_per_node=2", "-m", "--"]
    line = [*torchrun, "autotest", "doctor", "--timeout=3", "--device=cpu"]
    run = finish(start(line, tmp_path), tmp_path, 300)
    assert run.status == 0 and "7 of 7 checks passed" in run.output, run.output
    for fact in ("torch 2.", "2 ranks on 1 machine, started by torchrun", "devices: cpu", "backend: gloo"):
        assert run.output.count(fact) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("option", "status", "says"),
    [("--ranks=1", 2, "one rank splits nothing"), ("--device=cuda", 3, "What to do")],
)
def test_it_cannot_start(tmp_path, option, status, says):
    process = start([BIN / "autotest", "doctor", option], tmp_path, env=clean_env(CUDA_VISIBLE_DEVICES=""))
    run = finish(process, tmp_path, 300)
    assert run.status == status and says in run.output and "autotest works" not in run.output, run.output


@pytest.mark.parametrize(
    ("ranks", "chosen", "why"),
    [
        (1, "drawn", "the run had one rank"),
        (2, "broadcast", "no input was split or partial"),
        (2, "test", None),
    ],
)
def test_a_run_that_split_nothing_says_so_last(tmp_path, ranks, chosen, why):
    run = run_pytest(tmp_path, TESTS, "-k", chosen, ranks=ranks)
    assert run.status == 0 and any(each["split_cases"] for each in run.report["tests"]) == (why is None)
    assert f"NOTHING WAS SPLIT: {why}" in run.output.splitlines()[-1] if why else "NOTHING" not in run.output


def test_a_command_and_its_page_say_so_too(tmp_path):
    run = run_command(tmp_path, "sweep", "sin", "--ranks=1", "--cases=4")
    assert "NOTHING WAS SPLIT" in run.output.splitlines()[-1]
    assert "NOTHING WAS SPLIT" in (tmp_path / "report.html").read_text()
