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
