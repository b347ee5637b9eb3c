"""How many cases it takes to meet each of some real bugs: the median over 10 seeds, aimed and uniform.

python benchmarks/discovery.py [dtensor|paddle|oneflow] [pytest's options]

It exits 1 if a bug takes more than 20 cases, or no fewer than with uniform drawing.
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


def missed_goals(aimed: dict[str, float], uniform: dict[str, float]) -> list[str]:
    """A line for each. No drawing can beat one case, so a tie there is no loss."""
    missed = []
    for bug, cases in aimed.items():
        if cases > MOST:
            missed.append(f"{bug} takes more than {MOST} cases")
        if cases > 1 and cases >= uniform[bug]:
            missed.append(f"{bug} takes no fewer cases than with uniform drawing")
    return missed


def main(target: str = "dtensor", *options: str) -> int:
    aimed, uniform = (medians(target, drawing, [*options]) for drawing in ("aimed", "uniform"))
    print("| Bug | Aimed | Uniform |\n|---|---|---|")
    for bug in aimed:
        print(f"| {bug} | {aimed[bug]:g} | {uniform[bug]:g} |".replace("| inf", "| over 100"))
    missed = missed_goals(aimed, uniform)
    for line in missed:
        print(f"Goal missed: {line}.", file=sys.stderr)
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
