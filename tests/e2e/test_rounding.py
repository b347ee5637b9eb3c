import re
import shutil

import pytest
from harness import CASES, run_pytest, run_scripts


@pytest.mark.parametrize("ranks", [2, 4])
def test_rounding_is_no_finding(tmp_path, ranks):
    run = run_pytest(tmp_path, "rounding", "--autotest-cases=5", ranks=ranks)
    assert run.status == 0, run.output
    assert len(run.report["tests"]) == 40


@pytest.fixture(scope="module")
def allowance(tmp_path_factory):
    folder = tmp_path_factory.mktemp("allowance")
    shutil.copy(CASES / "call_tools.py", folder)
    return run_pytest(folder, "allowance")


def test_each_excuse_has_a_fault_beside_it_that_is_caught(allowance):
    outcomes = {test["id"]: (test["outcome"], bool(test["findings"])) for test in allowance.report["tests"]}
    due = {name: ("failed", True) if "_wrong" in name else ("passed", False) for name in outcomes}
    assert len(outcomes) == 40 and outcomes == due, allowance.output


@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("test_gradient_beside_a_cast[slope_wrong-before]", "doubled"),
        ("test_gradient_beside_a_cast[slope_wrong-after]", "doubled"),
        ("test_attention_in_bfloat16[softmax_wrong]", "softmax"),
    ],
)
def test_a_wrong_gradient_is_blamed_on_its_own_step(allowance, name, op):
    assert {(each["kind"], each["op"]) for each in allowance.findings(name)} == {("gradient", op)}


def test_a_wrong_view_does_not_spoil_the_gradient_of_its_base(allowance):
    assert allowance.finding("test_view_beside_a_gradient[alias_wrong]")["op"] == "alias"


def test_scripts_show_those_faults_until_they_are_fixed(allowance):
    # Where the terms overflow, the mended target does not give the reference's result either.
    tests = [test for test in allowance.report["tests"] if "test_terms_that_overflow" not in test["id"]]
    found = [each for test in tests for each in test["findings"] if each["repro"]]
    paths = [allowance.folder / each["repro"] for each in found]
    mended = [path.with_stem(f"{path.stem}_mended") for path in paths]
    for path, copy, finding in zip(paths, mended, found, strict=True):
        copy.write_text(re.sub(r"\w+_wrong\b", finding["op"], path.read_text()))
    endings = run_scripts([*paths, *mended])
    assert len(paths) >= 10
    assert [(each or "passed").partition(":")[0] for each in endings] == [
        *["AssertionError"] * len(paths),
        *["passed"] * len(paths),
    ]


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
