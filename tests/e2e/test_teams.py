"""`--jobs` and `autotest merge` give the findings of a single run."""

import json
import shutil

import pytest
from harness import BIN, CASES, finish, run_command, start

SWEEP = "sweep --ops-from=own_ops.py --cases=20 doubled wrong_when_even wrong_with_an_option crashing".split()  # noqa: SIM905


def sweep(folder, *options):
    folder.mkdir()
    shutil.copy(CASES / "own_ops.py", folder)
    return run_command(folder, *SWEEP, *options)


def merge(folder, *reports):
    return finish(start([BIN / "autotest", "merge", *reports, "--out=."], folder), folder)


def results(run):
    parts = ("kind", "op", "ranks", "inputs", "replay")
    return [
        (test["id"], test["cases"], [[each[part] for part in parts] for each in test["findings"]])
        for test in run.report["tests"]
    ]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teams")
    options = {"one": "--jobs=1", "two": "--jobs=2", "1": "--shard=1/2", "2": "--shard=2/2"}
    return {name: sweep(folder / name, each) for name, each in options.items()}


def test_two_teams_find_what_one_does(runs):
    assert results(runs["two"]) == results(runs["one"]) and runs["two"].status == 1
    assert [bool(findings) for _, _, findings in results(runs["one"])] == [False, True, True, True]


def test_shards_merge_into_the_whole_run(runs, tmp_path):
    merged = merge(tmp_path, runs["2"].folder / "report.json", runs["1"].folder)
    assert results(merged) == results(runs["one"]) and merged.status == 1
    assert merged.findings("wrong_when_even")[0]["repro"].startswith(str(tmp_path / "scripts"))
    assert "wrong_when_even" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        (None, "1 of 2 shards are missing: 2/2"),
        ({"shard": [1, 2]}, "shard 1/2 is given twice"),
        ({"seed": 1}, "their seed differs (0 and 1)"),
        ({"shard": [2, 3]}, "their number of shards differs"),
        ({"versions": {"torch": "1.0"}}, "their version of torch differs"),
        ({"options": {}}, "their ops_from differs"),
        ({"complete": False}, "did not finish"),
        ({"shard": None}, "does not say which shard it is"),
    ],
)
def test_reports_that_do_not_belong_together_are_refused(runs, tmp_path, changes, says):
    (tmp_path / "other.json").write_text(json.dumps(runs["2"].report | (changes or {})))
    run = merge(tmp_path, runs["1"].folder, *["other.json"] * bool(changes))
    assert run.status == 2 and says in run.output and not (tmp_path / "report.json").exists(), run.output
