"""`autotest search` on a real script. `tests/unit/test_search_order.py` has the order of a search."""

import shlex
import shutil
import signal
import time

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
    faults = "bias:A=1,B=1;weight:A=2,B=1,S=1;refuse:A=1,B=0,S=1"
    run = searched(tmp_path, "--vary A=0,1,2 --vary B=0,1 --both S=0,1", faults, "{tmp}")
    assert run.status == 1, run.output
    assert {own["op"]: (own["kind"], own["factor"], own["settings"]) for own in findings(run)} == {
        "bias": ("gradient", 2, {"A": "1", "B": "1"}),
        "weight": ("gradient", 2, {"A": "2", "B": "1", "S": "1"}),
    }
    assert len(findings(run)) == 2 and len(run.report["tests"]) == 12
    assert run.report["search"] == {
        "vary": {"A": ["0", "1", "2"], "B": ["0", "1"]},
        "both": {"S": ["0", "1"]},
        "pairs": 16,
        "covered_pairs": 16,
        "combinations": 12,
    }
    assert "these settings do not fit" in run.test("A=1,B=0,S=1")["skipped_because"]
    assert run.output.count("these settings do not fit") == 1
    # Each run has a folder of its own. The references and their noise ran once, and not for each combination.
    assert len(set((tmp_path / "starts").read_text().split())) <= 12 + 2 * 4
    assert not list(tmp_path.glob("**/*.safetensors")) and not (tmp_path / ".references").exists()

    [command] = [own["command"] for own in findings(run) if own["op"] == "bias"]
    alone = finish(
        start([BIN / "autotest", *shlex.split(command)[1:]], tmp_path), tmp_path / "autotest-report"
    )
    assert [own["op"] for own in findings(alone)] == ["bias"]


def test_a_crash_is_a_finding_and_a_value_is_only_text(tmp_path):
    text = "$(touch x) 'y' \\, z"
    options = f"--jobs 2 --vary ranks=1,2 --vary {shlex.quote(f'B=0,{text}')}"
    run = searched(tmp_path, options, "crash:ranks=2", "{B}")
    [finding] = findings(run)
    assert (run.status, finding["kind"], finding["settings"]) == (1, "error", {"ranks": "2"})
    assert sorted(test["outcome"] for test in run.report["tests"]) == ["failed", "failed", "passed", "passed"]
    assert "$(touch x) 'y' , z" in (tmp_path / "starts").read_text() and not (tmp_path / "x").exists()


def test_a_failing_reference_is_said_once(tmp_path):
    run = searched(tmp_path, "--vary A=0,1,2", "crash:A=0")
    assert (run.status, findings(run)) == (5, [])
    assert sum(line.endswith("RuntimeError: a planted crash") for line in run.output.splitlines()) == 1


def interrupted(folder, options, faults):
    """Ctrl-C comes while one combination hangs, after another has finished."""
    (folder / "hanging").unlink(missing_ok=True)
    process, deadline = launch(folder, options, faults), time.monotonic() + 120
    lines = [process.stdout.readline()]
    while not lines[-1].startswith("[1/"):
        lines.append(process.stdout.readline())
        assert lines[-1], "".join(lines)
    while not (folder / "hanging").exists():
        assert time.monotonic() < deadline
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    run = finish(process, folder, timeout=60)
    assert run.status == 130 and not run.report["complete"] and len(run.report["tests"]) == 1
    return "".join(lines)


def test_an_interrupted_search_resumes_unless_an_imported_module_has_changed(tmp_path):
    (tmp_path / "train.py").write_text("import helper")
    shutil.copy(CASES / "searched_script.py", tmp_path / "helper.py")
    interrupted(tmp_path, "--timeout 100 --jobs 2 --vary A=0,1", "hang:A=1")
    with (tmp_path / "helper.py").open("a") as helper:
        helper.write("# edited\n")
    assert "helper.py has changed" in interrupted(tmp_path, "--timeout 100 --jobs 2 --vary A=0,1", "hang:A=1")
    (tmp_path / "go on").touch()
    run = searched(tmp_path, "--timeout 100 --vary A=0,1", "hang:A=1")
    assert run.status == 0 and run.report["complete"] and len(run.report["tests"]) == 2, run.output
    assert "resuming after 1 " in run.output and "[1/2" not in run.output
