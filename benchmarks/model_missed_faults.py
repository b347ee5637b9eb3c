"""Count the faults in `tests/planted_plans` that `check_model` misses, and its false alarms on those plans.

python benchmarks/model_missed_faults.py [--faults SET ...] [--seeds N] [--jobs N]

Exits 1 if under 99% of the faults are caught, or if a sound check does not pass.
"""

import argparse
import importlib
import json
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from runs import ROOT, run_tests

GOAL = 0.99
Record = dict[str, Any]
sys.path.append(str(ROOT / "tests"))
selection = importlib.import_module("planted_plans.selection")


def measure(request: dict[str, Any]) -> list[Record]:
    os.environ["PLANTED_PLANS"] = json.dumps(request)
    options = "--tb=line", "-o", f"pythonpath={ROOT / 'tests'}"
    tests, _ = run_tests(ROOT / "tests/e2e/cases/miss_rate.py", *options)
    checks = selection.selected(json.dumps(request))
    return [selection.record(check, test) for check, test in zip(checks, tests, strict=True)]


def print_faults(faults: list[Record]) -> None:
    print("| Faults | Planted | Caught | Caught at their place |\n|---|---|---|---|")
    for column in ("kind", "dtype", "set", "all"):
        planted = Counter(fault.get(column, column) for fault in faults)
        caught, placed = (
            Counter(fault.get(column, column) for fault in faults if fault[field])
            for field in ("as_due", "is_placed")
        )
        for name, count in planted.items():
            print(f"| {name} | {count} | {caught[name]} ({caught[name] / count:.1%}) | {placed[name]} |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    parser.add_argument("--faults", nargs="*", default=list(selection.FAULTS), choices=list(selection.FAULTS))
    parser.add_argument("--seeds", type=int, default=50, help="of each sound plan, in each dtype")
    parser.add_argument("--jobs", type=int, default=1, help="launches side by side")
    given = parser.parse_args()
    request = {"faults": given.faults, "seeds": given.seeds, "every": given.jobs}
    with ProcessPoolExecutor(given.jobs) as pool:
        shares = pool.map(measure, [request | {"start": start} for start in range(given.jobs)])
        records = [record for share in shares for record in share]
    for record in records:
        if not record["as_due"] or not record.get("is_placed", True):
            label = "alarm" if record["set"] == "sound" else "elsewhere" if record["as_due"] else "missed"
            print(f"{label}: {record['name']}, {record['dtype']}: {record['outcome']} {record['findings']}")
    faults = [record for record in records if record["set"] != "sound"]
    sound = [record["as_due"] for record in records if record["set"] == "sound"]
    print_faults(faults)
    print(f"{sound.count(False)} false alarms in {len(sound):,} sound checks.")
    return int(sum(fault["as_due"] for fault in faults) < GOAL * len(faults) or not all(sound))


if __name__ == "__main__":
    sys.exit(main())
