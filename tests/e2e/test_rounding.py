import pytest
from harness import run_pytest


@pytest.mark.parametrize("ranks", [2, 4])
def test_rounding_is_no_finding(tmp_path, ranks):
    run = run_pytest(tmp_path, "rounding", "--autotest-cases=5", ranks=ranks, timeout=600)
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
