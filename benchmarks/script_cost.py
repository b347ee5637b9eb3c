"""The time and the memory that `watch` and `compare` add to a training script. It downloads the model.

python benchmarks/script_cost.py [watch] [long] [compare] [--model NAME|tiny] [--repeats N]

Both sides run the same script under the same torchrun command, in new interpreters with one thread a rank,
and take turns. A time is that of the whole command. Exits 1 if a goal is missed.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCRIPT = Path(__file__).with_name("script_cost_train.py")
AUTOTEST = (sys.executable, "-m", "autotest")
TOKENS, MEGABYTE, TIMEOUT = 512, 1e6, 7200
# The figures for "a few of the largest tensor", and for "the same" memory.
FEW, SAME = 5, 1.02


@dataclass(frozen=True)
class Cost:
    seconds: float
    own_peak: int  # the most bytes that the command's first process held, without mapped files
    loop: float  # seconds of the slowest rank's training loop
    rank_peak: int
    largest: int  # bytes of the largest weight


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    goal: float | None = None  # the most that it may be


def training(model: str, steps: int, ranks: int) -> list[str]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"]
    return [
        *torchrun,
        str(SCRIPT),
        f"--model={model}",
        f"--tokens={TOKENS}",
        f"--steps={steps}",
        "--figures=.",
    ]


def measure(command: Sequence[str]) -> Cost:
    with tempfile.TemporaryDirectory() as folder, Path(folder, "output").open("w+") as output:
        start, peak = time.monotonic(), 0
        env = os.environ | {"OMP_NUM_THREADS": "1"}
        process = psutil.Popen(command, cwd=folder, env=env, stdout=output, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                memory = process.memory_info()
                peak = max(peak, memory.rss - memory.shared)
            if time.monotonic() - start > TIMEOUT:
                process.terminate()
            time.sleep(0.02)
        seconds = time.monotonic() - start
        if process.returncode:
            output.seek(0)
            sys.exit(f"{output.read()}\nexit status {process.returncode}: {shlex.join(command)}")
        ranks = [json.loads(file.read_text()) for file in Path(folder).glob("*-of-*.json")]
    loop, rank_peak, largest = (max(rank[key] for rank in ranks) for key in ("loop", "peak", "largest"))
    return Cost(seconds, peak, loop, rank_peak, largest)


def watch(given: argparse.Namespace) -> Iterator[Figure]:
    command = training(given.model, given.steps, 2)
    pairs = [(measure(command), measure([*AUTOTEST, "watch", "--", *command])) for _ in range(given.repeats)]
    yield Figure("plain run, s", statistics.median(plain.seconds for plain, _ in pairs))
    yield Figure("watched run, s", statistics.median(watched.seconds for _, watched in pairs))
    ratio = statistics.median(watched.seconds / plain.seconds for plain, watched in pairs)
    yield Figure("watched against plain", ratio, 1.05)
    yield Figure("the loop alone", statistics.median(watched.loop / plain.loop for plain, watched in pairs))
    added = statistics.median(watched.rank_peak - plain.rank_peak for plain, watched in pairs)
    yield Figure("added to a rank's peak, MB", added / MEGABYTE, pairs[0][0].largest / MEGABYTE)
    yield Figure("peak of autotest's process, MB", max(watched.own_peak for _, watched in pairs) / MEGABYTE)


def long(given: argparse.Namespace) -> Iterator[Figure]:
    counts = given.long_steps // 10, given.long_steps
    first, last = (measure([*AUTOTEST, "watch", "--", *training("tiny", steps, 2)]) for steps in counts)
    for name, early, late in (
        ("a rank", first.rank_peak, last.rank_peak),
        ("autotest's process", first.own_peak, last.own_peak),
    ):
        yield Figure(f"peak of {name} in {counts[0]:,} steps, MB", early / MEGABYTE)
        yield Figure(f"peak of {name} in {counts[1]:,} steps, MB", late / MEGABYTE, SAME * early / MEGABYTE)


def compare(given: argparse.Namespace) -> Iterator[Figure]:
    def comparison(model: str) -> list[str]:
        reference = shlex.join(training(model, 3, 1))
        return [*AUTOTEST, "compare", "--reference", reference, "--", *training(model, 3, 2)]

    rounds = [
        ([measure(training(given.model, 3, ranks)) for ranks in (1, 2)], measure(comparison(given.model)))
        for _ in range(given.repeats)
    ]
    times = [(sum(run.seconds for run in plain), compared.seconds) for plain, compared in rounds]
    yield Figure("the two plain runs, s", statistics.median(plain for plain, _ in times))
    yield Figure("compare, s", statistics.median(compared for _, compared in times))
    yield Figure("compare against plain", statistics.median(compared / plain for plain, compared in times), 2)
    peak, idle = max(compared.own_peak for _, compared in rounds), measure(comparison("tiny")).own_peak
    yield Figure("peak of autotest's process, MB", peak / MEGABYTE)
    yield Figure("more than for a tiny model, in largest tensors", (peak - idle) / rounds[0][1].largest, FEW)


def main() -> int:
    parts = {part.__name__: part for part in (watch, long, compare)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="|".join(parts))
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=50, help="of the watched run")
    parser.add_argument("--long-steps", type=int, default=10_000, help="of the tiny model, against a tenth")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    if unknown := set(given.parts) - set(parts):
        parser.error(f"there is no part {', '.join(sorted(unknown))}")
    measure(training(given.model, 1, 1))  # so that neither side pays for the download or a cold disk
    is_missed = False
    print("| Part | What | Measured | Goal, at most |\n|---|---|---|---|")
    for name in given.parts:
        for figure in parts[name](given):
            goal = "" if figure.goal is None else f"{figure.goal:,.2f}"
            print(f"| {name} | {figure.name} | {figure.value:,.2f} | {goal} |", flush=True)
            is_missed |= figure.goal is not None and figure.value > figure.goal
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
