"""What a second run takes over from the first: checkpoints, reports, and a test whose worker died."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
from reports import entry, report

from autotest._cli import main as cli
from autotest._cli.checkpoints import Checkpoints
from autotest._engine.recovery.loaded_code import fingerprint
from autotest._engine.recovery.resume import RemoteTest
from autotest._ranks.diagnosis import Fault
from autotest._report.stored.outputs import Outputs


def checkpoints(folder, *files):
    found = Checkpoints(folder, "the command", Outputs())
    found.note_code([(str(file), fingerprint(str(file))) for file in files])
    return found


@pytest.mark.parametrize("save", [Checkpoints.append, Checkpoints.replace])
@pytest.mark.parametrize(
    ("text", "vouched", "resumes"),
    [("x = 1", False, True), ("x = 2", False, False), (None, False, False), ("x = 2", True, True)],
)
def test_resuming_needs_the_same_code_or_the_users_word(tmp_path, capsys, save, text, vouched, resumes):
    kernel = tmp_path / "kernel.py"
    kernel.write_text("x = 1")
    save(checkpoints(tmp_path, kernel), {"op": "add"})
    kernel.write_text(text) if text else kernel.unlink()
    assert len(checkpoints(tmp_path).resume([], vouched)) == resumes
    assert ("kernel.py has changed" in capsys.readouterr().out) != resumes


def test_a_module_that_takes_the_place_of_another_is_a_change(tmp_path):
    for name in ("old.py", "new.py"):
        (tmp_path / name).write_text("x = 1")
    checkpoints(tmp_path, tmp_path / "old.py").append({"op": "add"})
    new = str(tmp_path / "new.py")
    assert checkpoints(tmp_path).resume([(new, fingerprint(new))], False) == []


WATCHED = """
import json, pathlib, runpy
import before
from autotest._engine.recovery.loaded_code import loaded_code
loaded_code.watch()
import after, _decimal
runpy.run_path("script.py")
pathlib.Path("after.py").write_text("edited = True")
print(json.dumps(dict(loaded_code.news())))
"""


def test_code_is_noted_as_it_was_when_it_ran(tmp_path):
    files = [tmp_path / f"{name}.py" for name in ("before", "after", "script")]
    for file in files:
        file.write_text(f"name = {file.name!r}")
    due = {str(file): fingerprint(str(file)) for file in files}
    done = subprocess.run([sys.executable, "-c", WATCHED], cwd=tmp_path, capture_output=True, timeout=120)
    noted = json.loads(done.stdout)
    assert due.items() <= noted.items() and any("libc" in file for file in noted)


def test_an_earlier_report_is_gone_before_torch_is_imported(tmp_path, monkeypatch):
    def importing(_):
        assert not list(tmp_path.glob("report.*"))
        raise KeyboardInterrupt

    for name in ("report.json", "report.html"):
        (tmp_path / name).write_text("earlier")
    monkeypatch.setattr(cli, "importlib", SimpleNamespace(import_module=importing))
    assert cli.main(["sweep", f"--out={tmp_path}"]) == 130 and not list(tmp_path.iterdir())


def test_a_wrong_command_line_keeps_the_earlier_report(tmp_path):
    (tmp_path / "report.json").write_text("earlier")
    assert cli.main(["sweep", f"--out={tmp_path}", f"--known={tmp_path}/none.toml"]) == 2
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("report.json", "earlier")]


@pytest.mark.parametrize(("outcome", "checked", "status"), [("passed", 5, 0), ("skipped", 0, 5)])
def test_merged_shards_have_the_status_of_the_whole_run(tmp_path, outcome, checked, status):
    tests = [entry(outcome=outcome) | {"cases": {"checked": checked}}]
    for number, own in ((1, tests), (2, [])):
        (tmp_path / f"{number}.json").write_text(json.dumps(report(*own, shard=[number, 2])))
    assert cli.main(["merge", f"{tmp_path}/1.json", f"{tmp_path}/2.json", f"--out={tmp_path}"]) == status


SETUP, REFERENCE, TARGET = (
    {"phase": "setup"},
    *({"run_id": "0.0", "phase": at} for at in ("reference", "target")),
)


@pytest.mark.parametrize(
    ("places", "faults_told", "is_ended"),
    [([SETUP], 0, False), ([REFERENCE], 0, False), ([TARGET], 1, False), ([SETUP, SETUP], 0, True)],
)
def test_only_a_crash_before_the_target_ran_gets_a_second_try(tmp_path, places, faults_told, is_ended):
    crashes, jobs = (Fault("crash", [1], "killed", place) for place in places), []
    team = SimpleNamespace(run=lambda job, _: jobs.append(job) or next(crashes, None))
    test = RemoteTest(tmp_path / "journal", second_try=True)
    test.run(team, {}, print, lambda *_: None)
    assert (len(jobs), len(jobs[-1]["faults"]), test.fault is not None) == (2, faults_told, is_ended)
