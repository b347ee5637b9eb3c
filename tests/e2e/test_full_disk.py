"""A full disk loses no finding, leaves no half-written file, and fails the run with a clear error.

A file's size is limited instead of a disk being filled, which needs no privileges and fails in the same way.
"""

import re
import shutil

import pytest
from harness import BIN, CASES, finish, run_pytest, start

TESTS = """
import resource
from autotest import autotest, dual, random_tensor

def fill_the_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))

def double(x):
    return x * 2

def triple(x):
    return x * 3

def printing(x):
    print("a line that finds no room " * 100)
    return x * 2

@autotest(n=2)
def test_sound():
    fill_the_disk()
    return dual(double, printing)(random_tensor(shape=(4,)))

def test_the_supervisors_disk_fills():
    fill_the_disk()

@autotest(n=2)
def test_wrong():
    fill_the_disk()
    return dual(double, triple)(random_tensor(shape=(4,)))
"""
KNOWN = "format = 1\n" + "# a line of the user's\n" * 10


def errors(run):
    return re.findall(r"error: cannot write (.*): (?:File too large|No space left on device)", run.output)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("full")
    (folder / "known.toml").write_text(KNOWN)
    options = "--autotest-html=report.html", "--autotest-known=known.toml", "--autotest-write-known"
    return run_pytest(folder, TESTS, *options, "--junitxml=junit.xml")


def test_the_finding_reaches_the_terminal(run):
    assert run.status == 1, run.output
    assert "value finding in double" in run.output
    assert "1 failed, 2 passed" in run.output
    assert "INTERNALERROR" not in run.output and "Traceback" not in run.output


@pytest.mark.parametrize("file", [".py", "report.json", "report.html", "known.toml", "journal", ".stdout"])
def test_each_file_is_named(run, file):
    assert any(each.endswith(file) for each in errors(run)), run.output


def test_no_file_is_left_in_part(run):
    assert not list(run.folder.glob(".autotest/*")) and not list(run.folder.rglob("*.part"))
    assert (run.folder / "known.toml").read_text() == KNOWN
    assert run.report["complete"] is False
    assert (run.folder / "report.html").read_text().endswith("</html>\n")


def test_a_sweep_without_findings_fails_for_its_reports(tmp_path):
    shutil.copy(CASES / "own_ops.py", tmp_path)
    for name in ("report.json", "report.html"):
        (tmp_path / name).symlink_to("/dev/full")
    line = [BIN / "autotest", "sweep", "--ops-from=own_ops.py", "doubled", "--cases=2", "--out=."]
    run = finish(start(line, tmp_path), tmp_path)
    assert (run.status, errors(run)) == (4, ["report.json", "report.html"]), run.output
    assert "cases: 2 checked" in run.output
