"""Count findings in programs that are sound but round differently. Exits 1 if there is any.

python benchmarks/false_alarms.py
"""

import sys
from collections import Counter

from runs import ROOT, run_tests

# For each of 40 tests (10 programs in 4 dtypes) and each seed. Four ranks are slow on a small machine.
CASES = {2: 46, 4: 5}


def main() -> int:
    checked, alarms = Counter[int](), 0
    for seed in range(10):
        for ranks, cases in CASES.items():
            options = f"--autotest-ranks={ranks}", f"--autotest-seed={seed}", f"--autotest-cases={cases}"
            for test in run_tests(ROOT / "tests/e2e/cases/rounding.py", *options)[0]:
                checked[ranks] += test["cases"]["checked"]
                if test["outcome"] != "passed":
                    alarms += 1
                    print(*options, test["id"], test["findings"])
        print(
            f"after seed {seed}: cases checked by number of ranks {dict(checked)}, {alarms} alarms",
            flush=True,
        )
    return int(alarms > 0)


if __name__ == "__main__":
    sys.exit(main())
