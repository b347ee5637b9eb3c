"""How a run copes with what GPUs and NCCL do. No GPU takes part; see `cases/stand_ins.py`."""

import shutil
from pathlib import Path

import pytest
from harness import CASES, run_pytest, run_script


def on_stand_ins(folder, cases, *arguments):
    shutil.copy(CASES / "stand_ins.py", folder)
    return run_pytest(folder, cases, *arguments)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return on_stand_ins(tmp_path_factory.mktemp("gpu"), "on_stand_ins", "--autotest-timeout=3")


@pytest.mark.parametrize(
    "name",
    [
        "test_a_first_random_op_on_some_ranks",
        "test_a_slow_first_collective",
        "test_that_cache_is_cleared",
        "test_sound_after_an_assert",
        "test_sound_after_that",
    ],
)
def test_no_false_alarm(run, name):
    assert run.test(name)["outcome"] == "passed" and run.test(name)["cases"]["checked"], run.output


def test_a_device_side_assert_is_blamed_on_its_step(run):
    finding = run.finding("test_a_late_assert")
    assert (finding["kind"], finding["op"]) == ("crash", "doubled")
    assert "left its device unusable" in finding["message"] and "device-side assert" in finding["message"]


def test_an_assert_counts_as_rejecting_a_wrong_call(run):
    test = run.test("test_an_assert_rejects_a_wrong_call")
    assert not test["findings"] and "device-side assert" in str(test["left_out"])
    assert run.finding("test_a_wrong_call_is_accepted")["kind"] == "accepted"


def test_nccl_may_refuse_a_dtype(run):
    test = run.test("test_int16_is_refused")
    assert not test["findings"] and "not supported for NCCL" in str(test["unchecked_because"])


def test_the_stack_of_the_backward_thread_is_shown(run):
    finding = run.finding("test_a_hang_on_the_backward_thread")
    assert (finding["kind"], finding["ranks"]) == ("hang", [1]) and "stuck_in_backward" in finding["message"]


def test_ranks_that_each_see_their_own_gpu_as_number_0_do_not_share(run):
    assert run.report["devices"]["names"] == ["cpu:0 (stand-in)"] * 2 and not run.report["devices"]["shared"]


def test_ranks_may_share_a_gpu(tmp_path):
    run = on_stand_ins(tmp_path, "on_one_gpu")
    assert "backend: gloo, through the CPU, because ranks share a device" in run.output
    assert [run.test(name)["outcome"] for name in ("test_every_move", "test_all_to_all")] == ["passed"] * 2
    assert "give each rank a device" in str(run.test("test_send")["unchecked_because"])
    script = run.finding("test_wrong")["repro"]
    assert "stage_collectives" in Path(script).read_text() and "AssertionError" in run_script(script).output
