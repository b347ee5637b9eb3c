"""`watch`, `compare` and `search` on the stand-in: sound work passes, and a wrong kernel is found."""

import json
import shlex
import sys

from harness import BIN, CASES, finish, stand_in_env, start, warm_python

TRAIN = str(CASES / "train_on_device.py")


def on_cpu():
    return f"--reference=DEVICE=cpu {shlex.join([warm_python(), TRAIN])}"


def run_on_device(folder, command, *options, cold=False, **variables):
    python = sys.executable if cold else warm_python()
    line = [BIN / "autotest", command, "--import=stand_in", "--out=.", *options, "--", python, TRAIN]
    return finish(start(line, folder, env=stand_in_env(STAND_IN_MISSING="float64", **variables)), folder)


def findings(run):
    return [(found["kind"], found["op"]) for test in run.report["tests"] for found in test["findings"]]


def test_watching_waits_for_the_device_once_in_a_step(tmp_path):
    run = run_on_device(tmp_path, "watch", "--ranks=2", cold=True, PLAN="fsdp")
    assert run.status == 0, run.output
    assert [json.loads(path.read_text()) for path in tmp_path.glob("waits-*")] == [[1, 1, 1, 1]] * 2


def test_watch_finds_a_kernel_that_is_wrong_on_one_device(tmp_path):
    run = run_on_device(tmp_path, "watch", "--ranks=2", STAND_IN_WRONG="addcdiv:1")
    assert run.status == 1 and findings(run) == [("replica", "0.weight")], run.output


def test_a_script_on_the_device_compares_with_one_on_the_cpu(tmp_path):
    run = run_on_device(tmp_path, "compare", on_cpu())
    assert run.status == 0 and "tensors in 4 step(s)" in run.output, run.output


def test_compare_finds_a_wrong_kernel(tmp_path):
    run = run_on_device(tmp_path, "compare", on_cpu(), STAND_IN_WRONG="addcdiv")
    assert run.status == 1 and findings(run) == [("optimizer", "0.weight")], run.output


def test_search_finds_the_setting_with_a_wrong_kernel(tmp_path):
    """AdamW calls `addcdiv`, and nothing calls the other two."""
    run = run_on_device(tmp_path, "search", "--vary=STAND_IN_WRONG=cos,sin,addcdiv", "--steps=1")
    assert run.test("STAND_IN_WRONG=sin")["outcome"] == "passed", run.output
    assert run.finding("STAND_IN_WRONG=addcdiv")["settings"] == {"STAND_IN_WRONG": "addcdiv"}
