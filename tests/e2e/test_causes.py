"""The cause of a finding: the op, the strategy and the rule's line."""

import re
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest
from harness import CASES, run_pytest, run_scripts

only_2_13 = pytest.mark.skipif(not version("torch").startswith("2.13."), reason="the bugs are those of 2.13")


def run_in(folder, *arguments, **options):
    shutil.copy(CASES / "own_rules.py", folder)
    return run_pytest(folder, "causes", *arguments, **options)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_in(tmp_path_factory.mktemp("causes"))


def line_of(function):
    lines = (CASES / "own_rules.py").read_text().splitlines()
    return f"own_rules.py:{next(at for at, line in enumerate(lines, 1) if f'def {function}(' in line)}"


def cause(run, name):
    return run.findings(f"test_{name}")[0]["cause"]


@pytest.mark.parametrize(
    ("name", "op", "strategy", "rule"),
    [
        ("after_a_redistribution", "affine", "(S(1), S(0), B) -> P(sum)", "affine_rule"),
        ("square", "square", "(P(max)) -> P(max)", "power_rule"),
        ("backward", "slope", "(S(0), S(0)) -> B", "slope_rule"),
        ("raising_rule", "broken", None, "broken_rule"),
        ("stale_cache", "scaled", "(P(sum)) -> P(sum)", "scaled_rule"),
    ],
)
def test_a_users_rule_is_named_with_the_strategy_that_ran(run, name, op, strategy, rule):
    found = cause(run, name)
    assert (found["op"], found["strategy"], found["source"]) == (
        f"mylib.{op}.default",
        strategy,
        line_of(rule),
    )
    assert ("stale cache entry" in found["summary"]) == (name == "stale_cache")
    assert found["id"] in run.output


def test_the_finding_keeps_the_layouts_that_it_was_given(run):
    assert [each["sbp"] for each in run.finding("test_after_a_redistribution")["inputs"]] == [
        ["B"],
        ["S(0)"],
        ["B"],
    ]
    assert "KeyError: 0" in run.finding("test_raising_rule")["message"]


def test_one_fix_has_one_id_in_every_run(run, tmp_path):
    again = run_in(tmp_path, "--autotest-seed=7", "-k", "square", ranks=3)
    alike = {cause(run, "square")["id"], cause(run, "inside_a_dual_call")["id"], cause(again, "square")["id"]}
    assert len(alike) == 1
    assert not alike & {
        cause(run, name)["id"] for name in ("backward", "after_a_redistribution", "stale_cache")
    }


@pytest.mark.parametrize("name", ["no_op_is_wrong", "open_answers_are_no_cause"])
def test_a_cause_is_never_a_guess(run, name):
    assert {each["cause"] is None for each in run.findings(f"test_{name}")} == {True}


@only_2_13
@pytest.mark.parametrize(
    ("name", "op", "words", "file"),
    [
        ("decomposition", "aten.mse_loss_backward.default", "the decomposition", "_decomp/decompositions.py"),
        ("redistribution", "aten.add.Tensor", "the redistribution from B to P(sum)", "_redistribute.py"),
        ("copied_view", "aten.slice.Tensor", "the view is a copy", "_tensor_ops.py"),
    ],
)
def test_torchs_own_faults_are_told_apart(run, name, op, words, file):
    found = cause(run, name)
    assert found["op"] == op and words in found["summary"]
    assert re.fullmatch(rf"torch/.*{file}:\d+", found["source"])


def test_scripts_are_short_and_need_only_the_ops_own_module(run):
    names = "after_a_redistribution", "square", "backward"
    scripts = [run.folder / run.findings(f"test_{name}")[0]["repro"] for name in names]
    for text in map(Path.read_text, scripts):
        assert len(text.splitlines()) <= 35 and "\nimport own_rules\n" in text
        assert "test_causes" not in text and str(run.folder) not in text
    (mend := run.folder / "mend.py").write_text("import os\nos.environ['MENDED'] = '1'\n")
    endings = run_scripts([*scripts, mend, *scripts])
    assert [str(each).partition(":")[0] for each in endings] == ["AssertionError"] * 3 + ["None"] * 4


def test_an_entry_that_names_a_cause_hides_that_cause_alone(run, tmp_path):
    (tmp_path / "known.toml").write_text(
        f'[[finding]]\ncause = "{cause(run, "square")["id"]}"\nreason = "max"\n'
    )
    again = run_in(tmp_path, "--autotest-known=known.toml", "-k", "square or inside or test_backward")
    assert [each["outcome"] for each in again.report["tests"]] == ["xfailed", "xfailed", "failed"]
