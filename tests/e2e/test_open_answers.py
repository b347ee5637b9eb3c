"""On real ranks, another right answer passes and a wrong one fails, also in its script."""

import pytest
from harness import run_pytest, run_scripts

FAULTS = {
    "test_eigh[swapped_eigh]": ("value", "torch.linalg.eigh"),
    "test_eigh[steep_eigh]": ("gradient", "torch.linalg.eigh"),
    "test_own_loss[steep_eigh]": ("gradient", "torch.linalg.eigh"),
    "test_wrapped[swapped_wrapper]": ("value", "wrapped_eigh"),
    "test_wrapped[steep_wrapper]": ("gradient", "wrapped_eigh"),
    "test_own_rule[swapped_eigh]": ("value", "torch.linalg.eigh"),
    "test_eigvals[steep_eigvals]": ("gradient", "torch.linalg.eigvals"),
    "test_msort[steep_msort]": ("gradient", "torch.msort"),
    "test_duplicates[adding_copy]": ("value", "torch.index_copy"),
    "test_multinomial": ("random", "torch.multinomial"),
    "test_rrelu[steep_rrelu]": ("gradient", "torch.nn.functional.rrelu"),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_pytest(tmp_path_factory.mktemp("open"), "open_answers", timeout=300)


def test_only_the_wrong_answers_fail(run):
    failed = {
        test["id"].partition("::")[2]: sorted({(each["kind"], each["op"]) for each in test["findings"]})
        for test in run.report["tests"]
        if test["outcome"] != "passed"
    }
    assert failed == {name: [fault] for name, fault in FAULTS.items()}, run.output


def test_scripts_fail_until_the_kernel_is_right(run):
    scripts = [run.folder / run.findings(name)[0]["repro"] for name in FAULTS]
    mend = run.folder / "mend.py"
    mend.write_text("import os\nos.environ['MENDED'] = '1'\n")
    endings = run_scripts([*scripts, mend, *scripts])
    before, after = endings[: len(scripts)], endings[-len(scripts) :]
    assert all(str(each).startswith("AssertionError") and "expected" in each for each in before), before
    assert after == [None] * len(scripts)
