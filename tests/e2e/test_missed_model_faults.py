"""A sample of `benchmarks/model_missed_faults.py`: planted faults are caught, and sound plans pass."""

import json
from pathlib import Path

from harness import clean_env, run_pytest
from planted_plans.selection import record, selected


def test_a_sample_of_the_planted_and_the_sound_plans(tmp_path):
    request = json.dumps({"faults": ["generic"], "seeds": 2, "start": 0, "every": 23})
    options = "--tb=line", "-o", f"pythonpath={Path(__file__).parents[1]}"
    run = run_pytest(tmp_path, "miss_rate", *options, env=clean_env(PLANTED_PLANS=request))
    records = [record(*pair) for pair in zip(selected(request), run.report["tests"], strict=True)]
    assert {entry["set"] for entry in records} == {"generic", "sound"}
    # The benchmark counts this miss too: three bits in one activation's gradient average out in the weights'.
    misses = [(entry["name"].split()[0], entry["dtype"]) for entry in records if not entry["as_due"]]
    assert misses in ([], [("backward_one_precision_lower", "bfloat16")])
