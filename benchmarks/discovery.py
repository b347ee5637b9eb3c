"""How many cases it takes to meet each of some real bugs: the median over 10 seeds, aimed and uniform.

python benchmarks/discovery.py [dtensor|paddle|oneflow] [pytest's options]
"""

import math
import os
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from runs import run_tests

MOST = 20


def medians(target: str, drawing: str, options: list[str]) -> dict[str, float]:
    os.environ.update(TARGET=target, DRAWING=drawing)
    from discovery_cases import BUGS

    counts = defaultdict(list)
    options = [f"--autotest-target={target}", "--autotest-timeout=3", *options]
    for test in run_tests(Path(__file__).with_name("discovery_cases.py"), *options)[0]:
        bug = test["id"].partition("[")[2].rpartition("-")[0]
        _, kind, op = BUGS[bug]
        found = any(each["kind"] == kind and each["op"].endswith(op) for each in test["findings"])
        counts[bug].append(test["cases"]["checked"] + test["cases"]["unsupported"] if found else math.inf)
    return {bug: statistics.median(each) for bug, each in counts.items()}


def main(target: str = "dtensor", *options: str) -> int:
    aimed, uniform = (medians(target, drawing, [*options]) for drawing in ("aimed", "uniform"))
    print("| Bug | Aimed | Uniform |\n|---|---|---|")
    for bug in aimed:
        print(f"| {bug} | {aimed[bug]:g} | {uniform[bug]:g} |".replace("| inf", "| over 100"))
    return int(max(aimed.values()) > MOST)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
