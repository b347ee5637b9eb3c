"""NumPy as the reference, and `include_complex`, on real ranks."""

import shutil

import pytest
from harness import CASES, run_command, run_pytest, run_scripts

SHARED_FAULTS = {
    "test_against_numpy[function]": ("value", "torch.erf"),
    "test_against_numpy[in_place]": ("value", "torch.erf_"),
    "test_against_numpy[operator]": ("value", "torch.bitwise_xor_"),
    "test_against_numpy[complex]": ("value", "torch.tan"),
    "test_own_compare": ("value", "torch.erf"),
}
COMPLEX_FAULTS = {
    "test_complex[reads_memory]": ("value", "torch.square"),
    "test_complex[forgets_conjugate]": ("gradient", "torch.square"),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("references")
    shutil.copy(CASES / "faulty_kernels.py", folder)
    # Less than importing op_db takes.
    return run_pytest(folder, "references", "--autotest-timeout=3", timeout=300)


def test_only_the_planted_faults_fail(run):
    failed = {
        test["id"].partition("::")[2]: sorted({(each["kind"], each["op"]) for each in test["findings"]})
        for test in run.report["tests"]
        if test["outcome"] != "passed"
    }
    assert failed == {name: [fault] for name, fault in (SHARED_FAULTS | COMPLEX_FAULTS).items()}, run.output
    assert all("the reference is NumPy" in run.findings(name)[0]["message"] for name in SHARED_FAULTS)


def test_the_report_says_where_torch_stood_in(run):
    sound = run.test("test_sound")
    assert sound["reference"] == "numpy"
    assert {"torch.exp", "torch.matmul", "torch.sum", "torch.div", "torch.abs"} == set(sound["with_numpy"])
    assert list(sound["without_numpy"]["torch.softmax"]) == ["it has no counterpart"]
    assert "judged against torch instead: torch.Tensor.mT, torch.softmax" in run.output
    assert run.test("test_complex[right]")["without_numpy"] == {}


def test_scripts_fail_just_while_the_fault_is_there(run):
    shared, own = (
        [run.folder / run.findings(name)[0]["repro"] for name in names]
        for names in (list(SHARED_FAULTS)[:-1], COMPLEX_FAULTS)
    )
    compared = run.folder / run.findings("test_own_compare")[0]["repro"]
    mend = run.folder / "mend.py"
    mend.write_text("import os\nos.environ['MENDED'] = '1'\n")
    # The scripts of the user's own code import the test's module, which plants the faults in torch.
    endings = run_scripts([*shared, *own, compared, *shared, mend, *own])
    failing = endings[len(shared) : -len(own) - 1]
    assert all(str(each).startswith("AssertionError") and "expected" in each for each in failing), endings
    assert endings.count(None) == len(endings) - len(failing), endings


def test_a_sweep_uses_the_users_refs_and_conjugate_views(tmp_path):
    shutil.copy(CASES / "ops_with_refs.py", tmp_path)
    options = ("--reference=numpy", "--target=torch", "--ranks=1", "--cases=30")
    run = run_command(tmp_path, "sweep", "--ops-from=ops_with_refs.py", *options)
    outcomes = {test["id"]: test["outcome"] for test in run.report["tests"]}
    assert outcomes == {"right": "passed", "wrong": "failed", "no_ref": "passed", "ignores_conj": "failed"}
    found = {(each["kind"], each["inputs"][0]["dtype"]) for each in run.findings("ignores_conj")}
    assert found - {("gradient", "complex64")} == {("value", "complex64")}
    assert run.test("right")["with_numpy"] == {"double": 30}
    assert run.test("no_ref")["without_numpy"] == {"almost_double": {"it has no counterpart": 30}}
    assert "--reference=numpy" in run.output  # in the command that replays a finding
