"""`autotest search` on a real script. `tests/unit/test_search.py` has the order of a search."""

import json
import shlex
import shutil
import signal
import time

import pytest
from harness import BIN, CASES, finish, start, warm_python


def launch(folder, options, faults, *arguments):
    if not (folder / "train.py").exists():
        shutil.copy(CASES / "searched_script.py", folder / "train.py")
    command = [f"FAULTS={faults}", warm_python(), "train.py", *arguments]
    return start([BIN / "autotest", "search", "--out=.", *shlex.split(options), "--", *command], folder)


def searched(folder, *arguments):
    return finish(launch(folder, *arguments), folder, timeout=300)


def findings(run):
    return [finding for test in run.report["tests"] for finding in test["findings"]]


def test_faults_of_two_and_of_three_settings_are_shrunk_to_exactly_those(tmp_path):
    faults = "bias:ranks=2,A=1;weight:A=1,B=1,S=1;refuse:ranks=2,B=1,S=1"
    run = searched(tmp_path, "--vary ranks=1,2 --vary A=0,1 --vary B=0,1 --both S=0,1", faults, "{tmp}")
    assert run.status == 1, run.output
    assert {own["op"]: (own["kind"], own["factor"], own["settings"]) for own in findings(run)} == {
        "bias": ("gradient", 2, {"ranks": "2", "A": "1"}),
        "weight": ("gradient", 2, {"A": "1", "B": "1", "S": "1"}),
    }
    assert len(findings(run)) == 2 and len(run.report["tests"]) == 16
    assert run.report["search"] == {
        "vary": {"ranks": ["1", "2"], "A": ["0", "1"], "B": ["0", "1"]},
        "both": {"S": ["0", "1"]},
        "pairs": 24,
        "covered_pairs": 24,
        "combinations": 16,
    }
    assert "these settings do not fit" in run.test("ranks=2,A=0,B=1,S=1")["skipped_because"]
    assert run.output.count("these settings do not fit") == 1
    # Each run has a folder of its own. The references and their noise ran once, and not for each combination.
    assert len(set((tmp_path / "starts").read_text().split())) <= 16 + 2 * 4
    assert not list(tmp_path.glob("**/*.safetensors")) and not (tmp_path / ".references").exists()

    [command] = [own["command"] for own in findings(run) if own["op"] == "bias"]
    alone = finish(
        start([BIN / "autotest", *shlex.split(command)[1:]], tmp_path), tmp_path / "autotest-report"
    )
    assert [own["op"] for own in findings(alone)] == ["bias"]


def test_a_crash_is_a_finding_and_a_value_is_only_text(tmp_path):
    text = "$(touch x) 'y' \\, z"
    options = f"--jobs 2 --vary A=0,1 --vary {shlex.quote(f'B=0,{text}')}"
    run = searched(tmp_path, options, "crash:A=1", "{B}")
    [finding] = findings(run)
    assert (run.status, finding["kind"], finding["settings"]) == (1, "error", {"A": "1"})
    assert sorted(test["outcome"] for test in run.report["tests"]) == ["failed", "failed", "passed", "passed"]
    assert "$(touch x) 'y' , z" in (tmp_path / "starts").read_text() and not (tmp_path / "x").exists()


@pytest.mark.parametrize(("fault", "said"), [("crash", "a planted crash"), ("refuse", "do not fit")])
def test_a_failing_reference_is_said_once(tmp_path, fault, said):
    run = searched(tmp_path, "--vary A=0,1,2", f"{fault}:A=0")
    assert (run.status, findings(run)) == (5, [])
    assert sum(line.endswith(said) for line in run.output.splitlines()) == 1


@pytest.mark.parametrize(("is_edited", "jobs"), [(False, 2), (True, 1)])
def test_an_interrupted_search_resumes_unless_an_imported_module_has_changed(tmp_path, is_edited, jobs):
    (tmp_path / "train.py").write_text("import helper")
    shutil.copy(CASES / "searched_script.py", tmp_path / "helper.py")
    arguments = f"--jobs {jobs} --vary A=0,1", "hang:A=1"
    if jobs == 1:  # the first comparison is that of A=1, so another must hang
        arguments = "--vary A=0,1,2", "hang:A=2"
    process, deadline = launch(tmp_path, *arguments), time.monotonic() + 120
    while not ((tmp_path / "hanging").exists() and any(tmp_path.glob(".unfinished-*"))):
        assert time.monotonic() < deadline and process.poll() is None
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    stopped = finish(process, tmp_path, timeout=60)
    assert stopped.status == 130 and not json.loads((tmp_path / "report.json").read_text())["complete"]
    (tmp_path / "go on").touch()
    if is_edited:
        with (tmp_path / "helper.py").open("a") as helper:
            helper.write("# edited\n")
    run = searched(tmp_path, *arguments)
    assert run.status == 0 and run.report["complete"], run.output
    assert ("helper.py has changed" in run.output, "resuming after" in run.output) == (
        is_edited,
        not is_edited,
    )
    assert len(run.report["tests"]) == run.report["search"]["combinations"]
