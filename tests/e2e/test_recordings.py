"""What a live check has recorded gives the same result when it is compared from disk."""

from pathlib import Path

from harness import run_pytest

from autotest._compare.comparison import compare
from autotest._compare.thresholds import RecordedThresholds
from autotest._recording.storage import load


def test_stored_recordings_give_the_live_result(tmp_path):
    run = run_pytest(tmp_path, "recorded", "-o", f"pythonpath={Path(__file__).parents[1]}")
    for name, steps in (("right", 2), ("faulty", 1)):
        expected, actual = (load(tmp_path / name / side) for side in ("expected", "actual"))
        *_, last = compare(expected, actual, RecordedThresholds(expected))
        live = [(found["op"], found["message"]) for found in run.findings(f"test_plan[{name}]")]
        assert [(found.op, found.message) for found in last.divergences] == live
        assert (last.step, last.obstacle, len(live)) == (steps, "", int(name == "faulty"))
