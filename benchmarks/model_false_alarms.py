"""Run the right and the faulty plans of `check_model` in float32 and bfloat16, the right ones on 10 seeds.

python benchmarks/model_false_alarms.py [RANKS ...]

The ranks default to 2, 4 and 8. It exits 1 if a right plan fails, or if a fault is not caught at its place.
"""

import importlib
import os
import sys
from collections import Counter

from runs import ROOT, run_tests

SEEDS = 10


def main() -> int:
    sys.path.append(str(ROOT / "tests"))
    plans, runs = (getattr(importlib.import_module("training_plans"), name) for name in ("PLANS", "runs"))
    has_flaws = False
    for ranks in map(int, sys.argv[1:] or ["2", "4", "8"]):
        os.environ.update(PLAN_RANKS=str(ranks), PLAN_SEEDS=str(SEEDS))
        options = f"--autotest-ranks={ranks}", "--tb=line", "-o", f"pythonpath={ROOT / 'tests'}"
        tests, output = run_tests(ROOT / "tests/e2e/cases/training.py", *options)
        pairs = [(plans[name], test) for (name, _, _), test in zip(runs(ranks, SEEDS), tests, strict=True)]
        flaws = [flaw for plan, test in pairs if (flaw := plan.flaw(test, output))]
        models = [model for plan, test in pairs if plan.sort == "right" for model in test["models"]]
        rows = [row for model in models for row in model["layers"] if row["status"] == "right"]
        closest = max(row["error"] / row["allowed"] for row in rows if row["error"] and row["allowed"])
        print(*flaws, sep="\n")
        print(
            f"{ranks} ranks: runs {dict(Counter(plan.sort for plan, _ in pairs))}, {len(flaws)} not as due; "
            f"{len(rows)} tensors were right, the worst with {closest:.2f} of the allowed error"
        )
        has_flaws |= bool(flaws)
    return int(has_flaws)


if __name__ == "__main__":
    sys.exit(main())
