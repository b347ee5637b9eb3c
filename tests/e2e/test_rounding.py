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
