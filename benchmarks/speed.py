"""autotest's time per case, as a ratio to the loops that people write without it.

python benchmarks/speed.py [pytest's options]
"""

import statistics
import sys
from pathlib import Path

from runs import results_of

MOST = {"cached": 0.5, "new": 1.2, "converter": 1.0}


def main(*options: str) -> int:
    missed = False
    print("| Race | autotest, ms | The other, ms | Ratio | Quartiles | Goal |\n" + "|---" * 6 + "|")
    for name, ours, theirs in results_of(Path(__file__).with_name("speed_cases.py"), *options):
        low, ratio, high = statistics.quantiles(a / b for a, b in zip(ours, theirs, strict=True))
        times = " | ".join(f"{statistics.median(each) * 1000:.2f}" for each in (ours, theirs))
        goal = MOST[name.partition("[")[0]]
        print(f"| {name} | {times} | {ratio:.2f} | {low:.2f} to {high:.2f} | {goal} |")
        missed |= ratio > goal
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
