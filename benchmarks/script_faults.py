"""Count the faults in `tests/scripts` that `watch` and `compare` miss, and their false alarms on sound runs.

python benchmarks/script_faults.py [-k REGEX] [--command NAME] [--precision NAME ...] [--seeds N] [--jobs N]

It prints each run that is not as the catalog says, with the command that repeats it, and then the rates.
Without a filter it also finds the smallest error of scale that `compare` catches.
Exits 1 if under 99% of the faults are caught, or if a sound run does not pass.
"""

import argparse
import bisect
import importlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from runs import ROOT
from tqdm import tqdm

from autotest._core.findings import SILENT_KINDS

sys.path.append(str(ROOT / "tests"))
forking = importlib.import_module("forking")
PRECISIONS: tuple[str, ...] = importlib.import_module("scripts.rows").PRECISIONS
COMMANDS = ("watch", "compare")
GOAL = 0.99
TIMEOUT = 900
SCALE_ERRORS = [digit * 10.0**power for power in range(-8, 0) for digit in (1, 2, 5)]


@dataclass(frozen=True)
class Trial:
    """One run of `autotest` on a row of the catalog."""

    row: Any
    command: str
    precision: str
    seed: int = 0

    def line(self, python: str) -> list[str]:
        return self.row.command_line(self.command, python, self.precision, self.seed)

    def __str__(self) -> str:
        return f"{self.command} {self.row.name} in {self.precision}, seed {self.seed}"


@dataclass(frozen=True)
class Result:
    trial: Trial
    status: int | None  # None: it did not end
    test: dict[str, Any]  # of the report; empty if there is none
    output: str
    seconds: float

    @property
    def first_finding(self) -> dict[str, Any] | None:
        return next(iter(self.test.get("findings", [])), None)

    @property
    def is_caught(self) -> bool:
        """No fault of the catalog is loud, so an error or a hang is not a catch."""
        finding = self.first_finding
        return self.status == 1 and finding is not None and finding["kind"] in SILENT_KINDS

    @property
    def problem(self) -> str:
        """Empty if all is as the catalog says."""
        expected, finding = self.trial.row.expected, self.first_finding
        if self.status == 0:
            return "missed" if expected else ""
        if not self.is_caught:
            return "no end" if self.status is None else f"exit {self.status}"
        if not expected:
            return "false alarm"
        mistakes = expected.mistakes(finding, self.trial.command)
        return f"wrong {' and '.join(mistakes)}" if mistakes else ""

    def details(self) -> Iterator[str]:
        if self.trial.row.expected:
            yield str(self.trial.row.expected)
        if finding := self.first_finding:
            yield ", ".join(f"{field}={finding[field]}" for field in ("kind", "step", "op", "factor"))
            yield finding["message"].partition("\n")[0]
        elif self.status:
            yield self.test.get("skipped_because") or self.output.strip().rpartition("\n")[2]
        yield shlex.join(["autotest", *self.trial.line("python")])


def run(trial: Trial, python: str) -> Result:
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        log, report = Path(folder, "output"), Path(folder, "autotest-report", "report.json")
        with log.open("w") as output:
            line = [python, "-m", "autotest", *trial.line(python)]
            process = subprocess.Popen(
                line, cwd=folder, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
            try:
                status = process.wait(TIMEOUT)
            except subprocess.TimeoutExpired:
                status = None
            finally:
                process.kill()
        test = json.loads(report.read_text())["tests"][0] if report.exists() else {}
        return Result(trial, status, test, log.read_text(errors="replace"), time.monotonic() - start)


def is_installed(requirement: str) -> bool:
    wanted = Requirement(requirement)
    return version(wanted.name) in wanted.specifier


def is_selected(row: Any, given: argparse.Namespace) -> bool:
    return (
        bool(re.search(given.k, row.name))
        and (not given.ranks or row.ranks in given.ranks)
        and given.only in (None, "faults" if row.expected else "sound")
        and (row.is_held_out or not given.held_out)
        and (not row.needs or is_installed(row.needs))
    )


def select(rows: Sequence[Any], given: argparse.Namespace) -> list[Trial]:
    return [
        Trial(row, command, precision, seed)
        for precision in given.precision
        for row in rows
        if precision in row.precisions and is_selected(row, given)
        for command in given.command
        if getattr(row, command)
        for seed in range(1 if row.expected else given.seeds)
    ]


def run_all(trials: Sequence[Trial], python: str, jobs: int, verbosity: int) -> list[Result]:
    results = []
    with ThreadPoolExecutor(jobs) as pool:
        finished = pool.map(lambda trial: run(trial, python), trials)
        for result in tqdm(finished, total=len(trials), disable=None, leave=False):
            results.append(result)
            if result.problem or verbosity:
                headline = f"{result.problem or 'right'}: {result.trial} ({result.seconds:.0f} s)"
                tqdm.write("\n    ".join([headline, *result.details()]))
            if verbosity > 1:
                tqdm.write(result.output)
            sys.stdout.flush()
    return results


def print_rates(results: Sequence[Result]) -> None:
    print("\n| Runs | Faults | Caught | Described rightly | Sound runs | False alarms | Other ends |")
    print("|---" * 7 + "|")
    for command in COMMANDS:
        own = [result for result in results if result.trial.command == command]
        groups = {name: [result for result in own if result.trial.precision == name] for name in PRECISIONS}
        groups |= {"held out": [result for result in own if result.trial.row.is_held_out], "all": own}
        for name, group in groups.items():
            faults = [result for result in group if result.trial.row.expected]
            sound = [result for result in group if not result.trial.row.expected]
            caught, alarms = (sum(result.is_caught for result in part) for part in (faults, sound))
            right, passed = (sum(not result.problem for result in part) for part in (faults, sound))
            rate = f"{caught} ({caught / len(faults):.1%})" if faults else 0
            cells = len(faults), rate, right, len(sound), alarms, len(sound) - passed - alarms
            if group:
                print(f"| {command}, {name} | {' | '.join(map(str, cells))} |")


def smallest_scale_error(rows: Sequence[Any], precision: str, python: str) -> str:
    """By bisection, of a loss that is too large on two ranks, against the sound script on one."""
    [row] = [row for row in rows if row.name == "ddp,BUG=scale"]

    def is_caught(error: float) -> bool:
        scaled = replace(row, settings=f"{row.settings} SCALE={1 + error}")
        return run(Trial(scaled, "compare", precision), python).is_caught

    first = bisect.bisect_left(SCALE_ERRORS, True, key=is_caught)
    return f"{SCALE_ERRORS[first]:.0e}" if first < len(SCALE_ERRORS) else "none up to 50%"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    add = parser.add_argument
    add("-k", metavar="REGEX", default="", help="only rows with such a name, as in 'ddp,BUG=same_rows'")
    add("--command", nargs="+", choices=COMMANDS, default=COMMANDS)
    add("--precision", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    add("--ranks", nargs="+", type=int, help="only rows for these numbers of ranks")
    add("--only", choices=("sound", "faults", "scale"))
    add("--held-out", action="store_true", help="only the rows of tests/scripts/held_out.py")
    add("--seeds", type=int, default=1, help="of each sound run, in each precision")
    add("--jobs", type=int, default=1, help="runs side by side")
    add("--trainers", action="store_true", help="the catalog of tests/trainers, as launch/trainers runs it")
    add("--python", help="runs autotest and the scripts (default: forks of a server that has imported torch)")
    add("-v", action="count", default=0, help="print every run; twice: with its output")
    return parser.parse_args()


def main() -> int:
    given = parse()
    catalog = importlib.import_module("trainers.catalog" if given.trainers else "scripts.catalog")
    trials = select(catalog.ROWS, given)
    is_filtered = given.k or given.ranks or given.only or given.held_out or given.trainers
    measures_scale = given.only == "scale" or ("compare" in given.command and not is_filtered)
    if not trials and not measures_scale:
        sys.exit("no row of the catalog is selected")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    imports = dict.fromkeys(module for trial in trials for module in trial.row.imports)
    python = given.python or forking.Forks(os.environ).python(*forking.TRAINING, *imports)

    results = run_all(trials, python, given.jobs, given.v)
    if results:
        print_rates(results)
    if measures_scale:
        print("\n| Precision | Smallest error of scale that is caught |\n|---|---|")
        for precision in given.precision:
            print(f"| {precision} | {smallest_scale_error(catalog.ROWS, precision, python)} |", flush=True)
    caught = [result.is_caught for result in results if result.trial.row.expected]
    has_alarm = any(result.problem for result in results if not result.trial.row.expected)
    return int(sum(caught) < GOAL * len(caught) or has_alarm)


if __name__ == "__main__":
    sys.exit(main())
