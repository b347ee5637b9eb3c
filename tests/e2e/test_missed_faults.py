"""A small, seeded part of `benchmarks/missed_faults.py`."""

import subprocess
import sys
from pathlib import Path

from harness import clean_env

BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "missed_faults.py"


def test_planted_faults_are_caught_at_their_step_and_sound_programs_pass():
    line = [sys.executable, BENCHMARK, "--faults=50", "--cases=50", "--seed=0"]
    run = subprocess.run(line, env=clean_env(), capture_output=True, text=True, timeout=900)
    assert run.returncode == 0, run.stdout + run.stderr
    [total] = [row for row in run.stdout.splitlines() if row.startswith("| all |")]
    assert int(total.split("|")[2]) >= 50
    assert "On 2 ranks, 0 alarms" in run.stdout and "On 3 ranks, 0 alarms" in run.stdout
