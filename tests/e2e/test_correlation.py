import math

import numpy as np
import pytest
import torch
from harness import run_pytest, run_scripts

from autotest import autotest
from autotest._oracle.tensors.correlation import correlation

NAN, INF = math.nan, math.inf


def test_it_is_pearsons():
    first, second = np.random.default_rng(0).normal(size=(2, 50))
    due = np.corrcoef(first, first + second)[0, 1]
    for scale in (1, 1e300, 1e-300):
        assert correlation(torch.tensor(first * scale), torch.tensor(first + second)) == pytest.approx(due)


@pytest.mark.parametrize(
    ("actual", "expected", "due"),
    [
        ([], [], 1),
        ([0.0], [0.0], 1),
        ([2.0], [1.0], 0.8),
        ([1.0], [0.0], 0),
        ([2, 2], [1, 1], 0.8),
        ([1.0, 1.0], [1.0, -1.0], 0),
        ([True, False], [False, True], -1),
        ([1 + 2j, 3j], [2 + 4j, 6j], 1),
        ([1j, -1j], [-1j, 1j], -1),
        ([NAN, INF, 1.0, 2.0], [NAN, INF, 2.0, 5.0], 1),
        ([NAN], [NAN], 1),
        ([NAN, 1.0, 2.0], [0.0, 1.0, 2.0], 0),
        ([INF, 1.0, 2.0], [-INF, 1.0, 2.0], 0),
    ],
)
def test_it_is_always_defined(actual, expected, due):
    assert correlation(torch.tensor(actual), torch.tensor(expected)) == pytest.approx(due)


@pytest.mark.parametrize("pcc", [0, -0.5, 1.5, NAN, True, "0.9"])
def test_a_bad_threshold(pcc):
    with pytest.raises(ValueError, match="pcc must be"):
        autotest(pcc=pcc)


def test_it_finds_what_loose_tolerances_pass(tmp_path):
    run = run_pytest(tmp_path, "correlated", timeout=300)
    failed = {each["id"].partition("::")[2] for each in run.report["tests"] if each["outcome"] != "passed"}
    wrong = {"test_wrong_value": "value", "test_wrong_gradient": "gradient", "test_wrong_constant": "value"}
    assert failed == {*wrong, "test_tolerances_still_hold"}, run.output
    findings = [run.findings(name)[0] for name in wrong]
    assert [each["kind"] for each in findings] == list(wrong.values())
    assert all(
        "correlation of pcc=0.999" in each["message"] and each["op"] != "torch.neg" for each in findings
    )
    errors = run_scripts(each["repro"] for each in findings)
    assert all("expected a correlation of 0.999" in str(error) for error in errors), errors
