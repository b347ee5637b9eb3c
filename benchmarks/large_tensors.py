"""The time and the memory of one case with ten million elements, right or wrong, shrinking included.

python benchmarks/large_tensors.py [NAME ...]

Exits 1 if a case takes over two minutes or over 2 GB in a worker, or gets the wrong verdict.
"""

import json
import sys
from pathlib import Path

from runs import run_tests

CASES = Path(__file__).with_name("large_tensors_cases.py")
NAMES = [
    f"{op}-{layout}-{fault}"
    for op, layouts in (("sin", ("split", "partial")), ("matmul", ("split", "inner", "partial")))
    for layout in layouts
    for fault in ("right", "value", "gradient")
]
MOST_SECONDS, MOST_BYTES = 120, 2e9


def measure(name: str) -> bool:
    """In workers of its own, since a process only knows the peak of its whole life."""
    options = "-s", "-o", f"pythonpath={CASES.parent}"
    [test], output = run_tests(CASES, f"test_it.py::test_large[{name}]", *options)
    usage = [json.loads(line.partition("USAGE ")[2]) for line in output.splitlines() if "USAGE " in line]
    seconds, peak = map(max, zip(*usage, strict=True))
    found = " and ".join(each["kind"] for each in test["findings"]) or "right"
    print(f"| {name} | {found} | {seconds:.0f} | {peak / 1e9:.2f} |", flush=True)
    is_judged = test["cases"]["checked"] == 1 and found == name.rpartition("-")[2]
    return is_judged and seconds <= MOST_SECONDS and peak <= MOST_BYTES


if __name__ == "__main__":
    print("| Case | Verdict | Seconds | Peak of a worker, GB |\n|---|---|---|---|")
    within_goals = [measure(name) for name in sys.argv[1:] or NAMES]
    sys.exit(not all(within_goals))
