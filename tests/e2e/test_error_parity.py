"""`raises`, `check_errors` and `autotest sweep --errors`, on planted faults."""

import pytest
from harness import run_command, run_pytest, run_scripts

KERNELS = """
import torch
from torch.distributed.tensor import DTensor

def repeat(x, repeats):
    if len(repeats) != len(x):
        raise RuntimeError(f"got repeats.size(0) = {len(repeats)} and input.size(0) = {len(x)}")
    return x * 2

def repeat_on_shards(x, repeats):
    return repeat(x.to_local(), repeats.full_tensor()) if isinstance(x, DTensor) else repeat(x, repeats)

def lenient(x, repeats):
    return x * 2 if isinstance(x, DTensor) else repeat(x, repeats)
"""

TESTS = """
import kernels
from autotest import *

@autotest(n=6)
def test_local_sizes_in_the_message():
    with raises(RuntimeError, match=r"= 9 and input.size\\(0\\) = 4"):
        dual(kernels.repeat, kernels.repeat_on_shards)(random_tensor(1, 4), random_tensor(1, 9))

@autotest(n=6, check_errors=True)
def test_lenient():
    return dual(kernels.lenient)(random_tensor(1, random(1, 4)), random_tensor(1, random(1, 4)))

@autotest(n=6)
def test_lenient_unasked():
    return dual(kernels.lenient)(random_tensor(1, random(1, 4)), random_tensor(1, random(1, 4)))

@autotest(n=6, check_errors=True)
def test_always_rejected_by_both():
    return random_tensor(1, 3) + random_tensor(1, 4)
"""

OPS = """
import torch
from kernels import lenient, repeat
from torch.testing._internal.opinfo.core import ErrorInput, OpInfo, SampleInput

def wrong(info, device, **kwargs):
    yield ErrorInput(SampleInput(torch.ones(4), torch.ones(3)), error_regex="= 3 and")

ops = [
    OpInfo(op.__name__, op=op, dtypes=[torch.float32], sample_inputs_func=wrong, error_inputs_func=wrong)
    for op in (lenient, repeat)
]
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("errors")
    (folder / "kernels.py").write_text(KERNELS)
    return run_pytest(folder, TESTS)


def test_a_message_with_a_shards_size_and_a_lenient_target_are_found(run):
    wrong, lenient = (run.findings(name)[0] for name in ("test_local_sizes_in_the_message", "test_lenient"))
    assert (wrong["kind"], lenient["kind"]) == ("error", "accepted")
    assert "input.size(0) = 2" in wrong["message"]
    errors = run_scripts([wrong["repro"], lenient["repro"]])
    assert "actual message" in errors[0]
    assert "expected an error" in errors[1]


def test_errors_are_compared_only_on_request_and_then_count(run):
    assert run.test("test_lenient_unasked")["outcome"] == "passed"
    both = run.test("test_always_rejected_by_both")
    assert (both["outcome"], both["cases"]["checked"]) == ("passed", 6)


def test_a_sweep_of_error_inputs(tmp_path):
    (tmp_path / "kernels.py").write_text(KERNELS)
    (tmp_path / "my_ops.py").write_text(OPS)
    names = ("lenient", "repeat", "repeat_interleave", "ceil")
    run = run_command(tmp_path, "sweep", *names, "--errors", "--ops-from=my_ops", "--cases=8")
    assert {each["kind"] for each in run.findings("lenient")} == {"accepted"}
    assert (run.test("repeat")["outcome"], run.test("repeat")["cases"]["checked"]) == ("passed", 8)
    assert "torch.repeat_interleave" in run.test("repeat_interleave")["calls"]
    assert "no error input" in run.test("ceil")["skipped_because"]
