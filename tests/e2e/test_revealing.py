import re
import shutil

import pytest
from harness import CASES, run_pytest, run_scripts


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("revealing")
    shutil.copy(CASES / "call_tools.py", folder)
    return run_pytest(folder, "revealing")


def test_each_fault_is_caught_and_its_sound_twin_passes(run):
    outcomes = {test["id"]: (test["outcome"], bool(test["findings"])) for test in run.report["tests"]}
    due = {name: ("failed", True) if "_wrong" in name else ("passed", False) for name in outcomes}
    assert len(outcomes) == 47 and outcomes == due, run.output


@pytest.mark.parametrize("target", ["in_place_wrong", "on_the_shard_wrong"])
def test_the_step_that_writes_to_its_gradient_is_blamed(run, target):
    finding = run.finding(f"test_incoming_gradient_of_an_earlier_step[{target}]")
    assert (finding["kind"], finding["op"]) == ("gradient", "doubled")
    assert "wrote to its incoming gradient" in finding["message"]


def test_scripts_show_those_faults_until_they_are_fixed(run):
    tests = [test for test in run.report["tests"] if not re.search("in_a_module|named_range", test["id"])]
    found = [finding for test in tests for finding in test["findings"]]
    paths = [run.folder / finding["repro"] for finding in found]
    mended = [path.with_stem(f"{path.stem}_mended") for path in paths]
    for path, copy, finding in zip(paths, mended, found, strict=True):
        copy.write_text(re.sub(r"(?<!def )\b\w+_wrong\b", finding["op"], path.read_text()))
    endings = [(ending or "passed").partition(":")[0] for ending in run_scripts([*paths, *mended])]
    assert len(paths) >= 15
    assert endings == ["AssertionError"] * len(paths) + ["passed"] * len(paths)


def test_an_empty_shard_reaches_the_kernel(tmp_path):
    findings = run_pytest(tmp_path, "empty_shards", ranks=3).findings("test_column_max")
    assert [(finding["kind"], finding["inputs"][0]["shape"][0]) for finding in findings] == [("value", 4)]
