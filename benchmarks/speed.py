"""autotest's time per case, as a ratio to the loops that people write without it.

python benchmarks/speed.py [pytest's options]
"""

import sys
from pathlib import Path

from runs import print_ratios, results_of

MOST = {"cached": 0.67, "new": 1.2, "converter": 1.0}


def main(*options: str) -> int:
    results = results_of(Path(__file__).with_name("speed_cases.py"), *options)
    return print_ratios((name, ours, theirs, MOST[name.partition("[")[0]]) for name, ours, theirs in results)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
