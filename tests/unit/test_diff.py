"""`autotest diff` calls nothing fixed that was not compared again, and reads any release's reports."""

import argparse
import json
import subprocess
import sys

import pytest
from reports import RELEASED, entry, finding, report
from script_reports import found, run_report, search_report

from autotest._cli import diff
from autotest._report.stored import diff as rules
from autotest._report.stored.diff import Trend
from autotest._report.stored.reading import read_report, upgraded

RIGHT, WRONG, REFUSED = {"right": 4}, {"right": 2, "silent": 2}, {"unsupported": 4}
BUGGY, SOUND = entry("add", finding(), even=WRONG), entry(even=RIGHT)
GRADIENT = entry("add", finding(kind="gradient"), even=WRONG)


def apart(forward, backward, *findings):
    """A test as this release reports it."""
    cell = forward | ({"with_gradient": backward["right"]} if "right" in backward else {})
    table = {"torch.add": {"even": backward}} if backward else {}
    return entry("add", *findings, even=cell) | {"backward_calls": table}


BOTH, FORWARD_ONLY, NO_BACKWARD = apart(RIGHT, RIGHT), apart(RIGHT, REFUSED), apart(RIGHT, {})
WRONG_BACKWARD = apart(WRONG, WRONG, finding(kind="gradient"))
OLDER_BOTH = entry(even={"right": 4, "with_gradient": 4})
STORIES = {
    "backward stays declined": (FORWARD_ONLY, FORWARD_ONLY, []),
    "backward is declined": (BOTH, FORWARD_ONLY, [Trend.BACKWARD_DROPPED]),
    "backward is not compared": (BOTH, NO_BACKWARD, [Trend.BACKWARD_UNSEEN]),
    "backward is gained": (FORWARD_ONLY, BOTH, [Trend.BACKWARD_GAINED]),
    "backward broke": (BOTH, WRONG_BACKWARD, [Trend.BROKE]),
    "backward is fixed": (WRONG_BACKWARD, BOTH, [Trend.FIXED]),
    "only the right gradients are compared": (WRONG_BACKWARD, apart(RIGHT, {"right": 2}), [Trend.UNSEEN]),
    "the wrong backward is declined": (WRONG_BACKWARD, FORWARD_ONLY, [Trend.BACKWARD_DROPPED, Trend.REFUSED]),
    "forward is declined too": (BOTH, apart(REFUSED, {}), [Trend.DROPPED]),
    "a declined backward, counted anew": (entry(even=REFUSED), FORWARD_ONLY, []),
    "a declined backward, counted as before": (FORWARD_ONLY, entry(even=REFUSED), []),
    "backward is declined since an older report": (OLDER_BOTH, FORWARD_ONLY, [Trend.BACKWARD_DROPPED]),
    "backward is right as in an older report": (OLDER_BOTH, BOTH, []),
    "the same": (BUGGY, BUGGY, []),
    "broke": (SOUND, BUGGY, [Trend.BROKE]),
    "fixed": (BUGGY, SOUND, [Trend.FIXED]),
    "a new test": (entry("other"), BUGGY, [Trend.APPEARED]),
    "the test is gone": (BUGGY, entry("other"), [Trend.UNSEEN]),
    "skipped": (BUGGY, entry(outcome="skipped"), [Trend.UNSEEN]),
    "another layout ran": (BUGGY, entry(uneven=RIGHT), [Trend.UNSEEN]),
    "another op ran": (BUGGY, entry(op="torch.sub", even=RIGHT), [Trend.UNSEEN]),
    "only the right calls ran": (BUGGY, entry(even={"right": 2}), [Trend.UNSEEN]),
    "refused": (BUGGY, entry(even=REFUSED), [Trend.DROPPED, Trend.REFUSED]),
    "the wrong calls are refused": (BUGGY, entry(even={"right": 3, "unsupported": 1}), [Trend.REFUSED]),
    "raises now": (
        BUGGY,
        entry("add", finding(kind="error"), even={"right": 3, "loud": 1}),
        [Trend.BROKE, Trend.MASKED],
    ),
    "no backward": (GRADIENT, SOUND, [Trend.UNSEEN]),
    "gradient fixed": (GRADIENT, entry(even={"right": 4, "with_gradient": 4}), [Trend.FIXED]),
    "shrunk elsewhere": (
        entry("add", finding(layout="empty", seen_in=["even"]), even=WRONG, empty=RIGHT, uneven=RIGHT),
        entry("add", finding(layout="uneven", seen_in=["even"]), even=WRONG, empty=RIGHT, uneven=RIGHT),
        [],
    ),
    "spread": (
        entry("add", finding(), even=WRONG, empty=RIGHT),
        entry("add", finding(seen_in=["even", "empty"]), even=WRONG, empty=WRONG),
        [Trend.BROKE],
    ),
    "skipped now": (SOUND, entry(outcome="skipped"), [Trend.SKIPPED]),
    "support lost": (SOUND, entry(even=REFUSED), [Trend.DROPPED]),
    "support gained": (entry(even=REFUSED), SOUND, [Trend.GAINED]),
    "fails without a finding": (SOUND, entry(outcome="failed"), [Trend.FAILING]),
    "the body is fixed": (entry("add", finding("test body", "desync", "none")), SOUND, [Trend.FIXED]),
}


def changes(old, new):
    return rules.changes(upgraded(old), upgraded(new))


@pytest.mark.parametrize("story", STORIES)
def test_turns(story):
    old, new, trends = STORIES[story]
    assert [each.trend for each in changes(report(old), report(new))] == trends


@pytest.fixture
def run(tmp_path, capsys):
    def run(old, new):
        for name, content in (("old", old), ("new", new)):
            (tmp_path / name).mkdir(exist_ok=True)
            (tmp_path / name / "report.json").write_text(json.dumps(content))
        status = diff.run(argparse.Namespace(old=tmp_path / "old", new=tmp_path / "new" / "report.json"))
        return status, capsys.readouterr().out

    return run


def test_status_and_text(run):
    loud = entry("abs", finding("torch.abs", "error", message="\x1b[2J\ud800"), op="torch.abs")
    new = report(loud, BUGGY, seed=7, versions={"torch": "2.14.0"}, complete=False)
    status, text = run(report(entry("abs", op="torch.abs", even=RIGHT), SOUND), new)
    assert status == 1
    assert text.index("value in torch.add [even]  test add") < text.index("error in torch.abs [even]")
    for part in ("OLD: torch 2.13.0", "NEW: torch 2.14.0", "seeds differ (0 and 7)", "did not finish"):
        assert part in text
    assert "\\x1b[2J\\ud800" in text
    assert run(report(BUGGY), report(SOUND))[0] == 0


@pytest.mark.parametrize(
    ("new", "says"),
    [
        (report(SOUND, complete=False), "NEW is from a run that did not finish"),
        (report(), "NEW has no test that compared anything"),
        (report(entry("other", even=RIGHT)), "no test compared anything in both runs"),
    ],
)
def test_runs_that_cannot_be_lined_up(run, new, says):
    status, text = run(report(SOUND), new)
    assert status == 5 and says in text.splitlines()[-1] and "No change" not in text


def test_a_lost_gradient_fails_the_comparison_and_says_why(run):
    lost = NO_BACKWARD | {"backward_unchecked_because": {"the body returned nothing": 4}}
    status, text = run(report(BOTH), report(lost))
    assert status == 1
    assert "now not compared (1)\n  torch.add [even]  test add\n      the body returned nothing" in text
    assert run(report(BOTH, command="fuzz"), report(lost, command="fuzz"))[0] == 0


def test_a_report_of_the_first_release(run):
    released = json.loads(RELEASED.read_text())
    status, text = run(released, released)
    assert (status, text.splitlines()[-1]) == (0, "No change.")
    quiet = released | {"tests": [each | {"findings": [], "outcome": "passed"} for each in released["tests"]]}
    assert {each.trend for each in changes(released, quiet)} == {Trend.FIXED}
    unchecked = quiet | {"tests": [each | {"cases": {"checked": 0}} for each in quiet["tests"]]}
    assert {each.trend for each in changes(released, unchecked)} == {Trend.UNSEEN}
    assert run(quiet, released)[0] == 1
    later = report(entry("test_real.py::test_argmax", op="torch.argmax", uneven=RIGHT))
    fixed = [each for each in changes(released, later) if each.trend is Trend.FIXED]
    assert [(each.kind, each.layout) for each in fixed] == [("value", "uneven")]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_report_saved_on_windows(tmp_path, encoding):
    (tmp_path / "report.json").write_bytes(RELEASED.read_text().replace("\n", "\r\n").encode(encoding))
    assert read_report(tmp_path) == read_report(RELEASED)


BAD_FILES = {
    "No such file": None,
    "the file is empty": b"",
    "cut short": RELEASED.read_bytes()[:500],
    "not JSON": b"\x89PNG\r\n\x1a\n",
    "web page": b"<!doctype html>\n<html>",
    "not a report": b"[1]",
    "has format 2": b'{"format": 2}',
    "report.seed is missing": b'{"format": 1}',
    r"tests\[0\].findings\[0\].op must be text": json.dumps(report(entry("add", finding(3)))).encode(),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_bad_files(tmp_path, message):
    if BAD_FILES[message] is not None:
        (tmp_path / "report.json").write_bytes(BAD_FILES[message])
    with pytest.raises(ValueError, match=f"report.json: .*{message}"):
        read_report(tmp_path)


def test_it_needs_no_torch():
    code = "import sys, autotest._cli.diff; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0


def test_changes_with_one_cause_are_listed_together(tmp_path, capsys):
    cause = {
        "id": "3f9a1c20",
        "summary": "a wrong rule",
        "op": "aten.add",
        "strategy": None,
        "source": "f.py:1",
    }
    ops = {"torch.add": cause, "torch.mul": None, "torch.sub": cause}
    old = report(*(entry(op, op=op, even=RIGHT) for op in ops))
    new = report(*(entry(op, finding(op, cause=own), op=op, even=WRONG) for op, own in ops.items()))
    for name, each in (("old", old), ("new", new)):
        (tmp_path / name).write_text(json.dumps(each))
    assert diff.run(argparse.Namespace(old=tmp_path / "old", new=tmp_path / "new")) == 1
    text = capsys.readouterr().out
    assert text.count("cause 3f9a1c20: a wrong rule (f.py:1)") == 1
    assert (
        text.index("cause 3f9a") < text.index("torch.add") < text.index("torch.sub") < text.index("torch.mul")
    )


SCRIPTS = {
    "sound": run_report("watch"),
    "short": run_report("watch", steps=2),
    "same data": run_report("watch", found("data", step=3)),
    "crashing": run_report("watch", found("crash")),
    "no step": run_report("watch", steps=0, obstacle="it took no step"),
}


@pytest.mark.parametrize(
    ("old", "new", "trends"),
    [
        ("sound", "same data", [Trend.BROKE]),
        ("short", "same data", [Trend.APPEARED]),
        ("same data", "same data", []),
        ("same data", "sound", [Trend.FIXED]),
        ("same data", "short", [Trend.UNSEEN]),
        ("same data", "no step", [Trend.UNSEEN]),
        ("same data", "crashing", [Trend.APPEARED, Trend.MASKED]),
    ],
)
def test_a_scripts_finding_is_fixed_only_by_a_run_that_passes_its_step(old, new, trends):
    assert [
        change.trend for change in rules.changes(upgraded(SCRIPTS[old]), upgraded(SCRIPTS[new]))
    ] == trends


def test_it_is_no_change_if_a_search_meets_its_finding_in_another_combination_first():
    old, new = search_report(), search_report()
    first, *_, last = (test for test in new["tests"] if test["outcome"] == "failed")
    first["findings"], last["findings"] = [], first["findings"]
    assert rules.changes(upgraded(old), upgraded(new)) == []
