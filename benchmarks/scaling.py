"""What grows with the cases, the elements and the ranks.

python benchmarks/scaling.py
"""

import sys
from pathlib import Path

from runs import print_ratios, results_of

CASES = Path(__file__).with_name("scaling_cases.py")
MOST_TIME = 11  # for ten times the work
MOST_BYTES = 100  # for each further case; a list of anything about the cases would take more
RANKS = (2, 4, 8)


def main() -> int:
    tenfold = results_of(CASES, "-k", "tenfold")
    missed = print_ratios((name, more, fewer, MOST_TIME) for name, more, fewer in tenfold)
    for process, cases, before, after in results_of(CASES, "-k", "memory"):
        print(f"{process}: {before / 2**20:.1f} MiB, and {after / 2**20:.1f} MiB after {cases:,} more cases")
        missed |= after - before > MOST_BYTES * cases
    counts = [results_of(CASES, "-k", "exchanges", f"--autotest-ranks={ranks}") for ranks in RANKS]
    for row in zip(*counts, strict=True):
        print(f"{row[0][0]} on {RANKS} ranks: {', '.join(f'{count:.2f}' for _, count in row)} for each case")
        missed |= max(count for _, count in row) > row[0][1]
    return missed


if __name__ == "__main__":
    sys.exit(main())
