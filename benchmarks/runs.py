"""Start pytest on a benchmark's test file, and read its report."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]


def run_tests(file: Path, *options: str, timeout: float = 3600) -> tuple[list[dict[str, Any]], str]:
    """The report's tests, and pytest's output. The run sees none of the project's own settings."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_it.py").write_bytes(file.read_bytes())
        command = [sys.executable, "-m", "pytest", "-q", "--autotest-json=report.json", *options]
        output = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=timeout).stdout
        return json.loads(Path(folder, "report.json").read_text())["tests"], output


def results_of(file: Path, *options: str) -> list[Any]:
    """What the tests of a file, which must all pass, have printed as JSON after the word RESULT."""
    tests, output = run_tests(file, "-s", "-o", f"pythonpath={ROOT / 'benchmarks'}", *options)
    if any(test["outcome"] != "passed" for test in tests):
        sys.exit(output)
    return [json.loads(line.split(" ", 1)[1]) for line in output.splitlines() if line.startswith("RESULT ")]
