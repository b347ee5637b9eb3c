"""Plant faults in programs from real models and count those that are missed; then count false alarms.

python benchmarks/missed_faults.py [--faults N] [--cases N] [--seed N] [--scaled] [-k PROGRAMS]

Exits 1 if under 99.5% of the faults are caught at their step, or if an unharmed program gives an alarm.
"""

import argparse
import math
import os
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from model_programs import PROGRAMS
from runs import results_of

GOAL = 0.995
TESTS = 3 * len(PROGRAMS)  # one for each dtype
Record = dict[str, Any]


def measure(ranks: int, cases: int, faults: int, *options: str) -> tuple[list[Record], list[Record]]:
    """The unharmed cases and the faults. `cases` and `faults` are the least numbers over all programs."""
    os.environ.update(CASES=str(math.ceil(cases / TESTS)), FAULTS=str(math.ceil(faults / TESTS)))
    results = results_of(
        Path(__file__).with_name("missed_faults_cases.py"), f"--autotest-ranks={ranks}", *options
    )
    return [each for what, each in results if what == "sound"], [
        each for what, each in results if what == "planted"
    ]


def is_caught(record: Record) -> bool:
    """At its step and nowhere else, as a wrong gradient if and only if it was planted in one."""
    fault, kinds = record["fault"], {each["kind"] == "gradient" for each in record["findings"]}
    return set(record["blamed"]) == {fault["step"]} and kinds == {fault["in_gradient"]}


def _case(record: Record) -> str:
    return f"{record['program']}, {record['dtype']} up to {record['magnitude']:g}, case {record['attempt']}"


def print_faults(planted: list[Record]) -> float:
    missed = [each for each in planted if not is_caught(each)]
    for record in missed:
        fault, found = record["fault"], [(each["kind"], each["op"]) for each in record["findings"]]
        where = f"{'the gradient of ' * fault['in_gradient']}{fault['op']}"
        print(f"missed: {_case(record)}: {fault['kind']} in {where}: {fault['note']}; found {found}")
    print("| Faults | Planted | Caught at their step |\n|---|---|---|")
    for group in (
        lambda fault: fault["kind"],
        lambda fault: "in a gradient" if fault["in_gradient"] else "in a value",
        lambda fault: fault["dtype"],
        lambda _: "all",
    ):
        counts, misses = (Counter(group(each["fault"]) for each in some) for some in (planted, missed))
        for name, count in sorted(counts.items()):
            print(f"| {name} | {count:,} | {1 - misses[name] / count:.2%} |")
    return 1 - len(missed) / len(planted)


def print_alarms(sound: list[Record], ranks: int) -> int:
    alarms = [each for each in sound if each["findings"]]
    for record in alarms:
        for each in record["findings"]:
            where = f"{each['kind']} in {each['op']} of {each['inputs']}"
            print(f"alarm: {_case(record)}: {where}: {each['message']!r}")
    checked = sum(each["status"] == "checked" for each in sound)
    print(f"On {ranks} ranks, {len(alarms)} alarms in {checked:,} checked cases of the unharmed programs.")
    return len(alarms)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--faults", type=int, default=5000, help="all on two ranks")
    parser.add_argument("--cases", type=int, default=10_000, help="a quarter of them on three ranks")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-k", default="", help="pytest's expression, to run only some programs")
    parser.add_argument("--scaled", action="store_true", help="only the tool's own large and tiny values")
    given = parser.parse_args()
    os.environ["SCALED"] = "1" if given.scaled else ""
    options = f"--autotest-seed={given.seed}", "-k", given.k
    sound, planted = measure(2, given.cases * 3 // 4, given.faults, *options)
    caught = print_faults(planted) if planted else 1
    alarms = print_alarms(sound, 2)
    sys.stdout.flush()
    if given.cases:
        alarms += print_alarms(measure(3, given.cases // 4, 0, *options)[0], 3)
    return int(caught < GOAL or alarms > 0)


if __name__ == "__main__":
    sys.exit(main())
