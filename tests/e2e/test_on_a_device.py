"""Op tests and `check_model` on the stand-in accelerator of `tests/stand_in`. No GPU takes part."""

import shutil
from pathlib import Path

import pytest
from harness import CASES, run_pytest, run_script, stand_in_env


def on_stand_in(folder, cases, *arguments, **variables):
    shutil.copy(CASES / "like_nccl.py", folder)
    options = ("-p", "stand_in", "--autotest-device=standin", *arguments)
    return run_pytest(folder, cases, *options, env=stand_in_env(**variables))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("device")
    shutil.copy(CASES / "ops_on_device.py", folder / "test_ops_on_device.py")
    return on_stand_in(folder, "on_device", "--autotest-timeout=3", "--tb=line")


def test_each_rank_has_a_device_and_the_back_ends_collectives(run):
    devices = run.report["devices"]
    assert devices["names"] == ["standin:0 (stand-in)", "standin:1 (stand-in)"]
    assert devices["backend"] == "standin_ccl" and not devices["through_cpu"]


@pytest.mark.parametrize(
    ("name", "kind", "op"),
    [
        ("test_value", "value", "torch.sin"),
        ("test_gradient", "gradient", "torch.nn.functional.gelu"),
        ("test_autocast_in_a_dual_function", "value", "without_the_bodys_autocast"),
        ("test_a_tensor_parallel_model", "gradient", "2"),
        ("test_tied_weights_under_fsdp", "gradient", "2"),
    ],
)
def test_sound_work_passes_and_a_wrong_kernel_is_found(run, name, kind, op):
    assert run.test(f"{name}[sound]")["outcome"] == "passed", run.output
    assert (kind, op) in [(found["kind"], found["op"]) for found in run.findings(f"{name}[wrong]")]


@pytest.mark.parametrize(
    "name",
    [
        "test_a_move_to_the_device",
        "test_sizes_stay_on_the_cpu",
        "test_a_packed_sequence",
        "test_a_random_op_with_a_generator",
        "test_a_conjugate_view",
        "test_a_model_on_the_device_with_its_own_autocast",
        "test_a_first_random_op_on_some_ranks",
        "test_a_slow_first_collective",
        "test_that_cache_is_cleared",
        "test_sound_after_an_assert",
        "test_sound_after_that",
    ],
)
def test_no_false_alarm(run, name):
    assert run.test(name)["outcome"] == "passed" and run.test(name)["cases"]["checked"], run.output


@pytest.mark.parametrize("target", ["torch", "dtensor"])
def test_a_device_declines_in_its_own_way(run, target):
    for call, words in (
        ("cos-float32", "Could not"),
        ("tan-float32", "dtype"),
        ("exp-float64", "cannot hold"),
    ):
        test = run.test(f"test_a_gap[{call}-{target}]")
        assert test["outcome"] == "skipped" and words in str(test["unchecked_because"])
    assert run.finding(f"test_a_gap[sinh-float32-{target}]")["kind"] == "error"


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


def test_ranks_may_share_a_device(tmp_path):
    run = on_stand_in(tmp_path, "on_one_device", STAND_IN_VISIBLE_DEVICES="0")
    assert "backend: gloo, through the CPU, because ranks share a device" in run.output
    for name in ("test_every_move", "test_all_to_all", "test_local_rank_is_the_number_of_the_device"):
        assert run.test(name)["outcome"] == "passed", run.output
    assert "give each rank a device" in str(run.test("test_send")["unchecked_because"])
    script = run.finding("test_wrong")["repro"]
    assert "stage_collectives" in Path(script).read_text() and "AssertionError" in run_script(script).output
