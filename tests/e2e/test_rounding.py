import pytest
from harness import run_pytest


@pytest.mark.parametrize("ranks", [2, 4])
def test_rounding_is_no_finding(tmp_path, ranks):
    run = run_pytest(tmp_path, "rounding", "--autotest-cases=5", ranks=ranks)
    assert run.status == 0, run.output
    assert len(run.report["tests"]) == 40


SMALLEST_CAUGHT = """
import pytest
from autotest import autotest, dual, random_tensor, torch

def product(x, y, error=0):
    return (x @ y) * (1 + error)

ERRORS = {"float64": 1e-10, "float32": 1e-4, "float16": 0.01, "bfloat16": 0.08}

@pytest.mark.parametrize("dtype, error", ERRORS.items())
@autotest(n=5, auto_backward=False)
def test_it(dtype, error):
    x, y = (random_tensor(2, 6, 6, dtype=getattr(torch, dtype)) for _ in range(2))
    return dual(product, lambda x, y: product(x, y, error))(x, y)
"""


def test_small_errors_are_caught_in_each_dtype(tmp_path):
    run = run_pytest(tmp_path, SMALLEST_CAUGHT)
    for test in run.report["tests"]:
        assert {each["kind"] for each in test["findings"]} == {"value"}
        assert test["findings"][0]["repro"] is None
        assert "<lambda> cannot be imported by name" in test["findings"][0]["no_repro_because"]
    assert len(run.report["tests"]) == 4


JUMPS = """
from autotest import autotest, dual, sbp, torch

def floor_of_sum(x):
    return (x * 0.1).sum().floor()

def one_rounding_less(x):
    return ((x * 0.1).sum() * (1 - 2**-23)).floor()

def whole_numbers():
    return torch.tensor([5.0, 3.0, 2.0]).to_global(sbp=sbp.broadcast)

@autotest(n=1)
def test_after_a_rounded_sum():
    return dual(floor_of_sum, one_rounding_less)(whole_numbers())

@autotest(n=1)
def test_after_an_exact_sum():
    return dual(lambda x: x.sum().ceil(), lambda x: x.sum().floor() + 1)(whole_numbers())
"""


def test_a_jump_within_one_step_is_excused_only_after_rounding(tmp_path):
    run = run_pytest(tmp_path, JUMPS)
    assert run.test("test_after_a_rounded_sum")["outcome"] == "passed"
    assert run.finding("test_after_an_exact_sum")["kind"] == "value"
