"""Start pytest on a benchmark's test file, and read and print what it has measured."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]


def run_tests(file: Path, *options: str, timeout: float = 7200) -> tuple[list[dict[str, Any]], str]:
    """The report's tests, and pytest's output. The run sees none of the project's own settings."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_it.py").write_bytes(file.read_bytes())
        command = [sys.executable, "-m", "pytest", "-q", "--autotest-json=report.json", *options]
        output = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=timeout).stdout
        return json.loads(Path(folder, "report.json").read_text())["tests"], output


def tell(*result: Any) -> None:
    """In a test, for `results_of`."""
    if os.environ["RANK"] == "0":
        print("\nRESULT", json.dumps(result))


def results_of(file: Path, *options: str) -> list[Any]:
    """What the tests of a file, which must all pass, have had to `tell`."""
    tests, output = run_tests(file, "-s", "-o", f"pythonpath={ROOT / 'benchmarks'}", *options)
    if any(test["outcome"] != "passed" for test in tests):
        sys.exit(output)
    return [json.loads(line.split(" ", 1)[1]) for line in output.splitlines() if line.startswith("RESULT ")]


def print_ratios(rows: Iterable[tuple[str, Sequence[float], Sequence[float], float]]) -> int:
    """A row has a name, seconds and seconds to compare them with, and a goal. Returns 1 if one is missed."""
    missed = False
    print("| What | Time, ms | Against, ms | Ratio | Quartiles | Goal |\n" + "|---" * 6 + "|")
    for name, ours, theirs, goal in rows:
        low, ratio, high = statistics.quantiles(a / b for a, b in zip(ours, theirs, strict=True))
        times = " | ".join(f"{statistics.median(each) * 1000:,.1f}" for each in (ours, theirs))
        print(f"| {name} | {times} | {ratio:.2f} | {low:.2f} to {high:.2f} | {goal} |")
        missed |= ratio > goal
    return int(missed)
