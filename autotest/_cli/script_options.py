"""The options of the commands that run a user's own script."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autotest._engine import parsing
from autotest._runs.search.space import Setting

Parsed = Callable[[Callable[[str], Any]], Callable[[str], Any]]
SCRIPT_COMMANDS = {
    "watch": "Check from one run of your training script that its ranks train one model.",
    "compare": "Check that two runs of your training script train the same model.",
    "search": "Find the combination of your training script's settings that trains another model.",
}
_MOST_RANKS = 1024
_MOST_JOBS = 128


def add_shared(parser: argparse.ArgumentParser, parsed: Parsed, steps: str, timeout: str) -> None:
    """`steps` and `timeout` say what their defaults are."""
    add = parser.add_argument
    parser.usage = "%(prog)s [options] -- COMMAND ..."
    add(
        "--ranks",
        metavar="N",
        type=parsed(parsing.whole(1, _MOST_RANKS)),
        help="start N copies with torchrun's environment (default: run the command as it is typed)",
    )
    add(
        "--steps",
        metavar="K",
        type=parsed(parsing.whole(1)),
        help=f"end the run after K optimizer steps (default {steps})",
    )
    add(
        "--timeout",
        metavar="SECONDS",
        type=parsed(parsing.seconds),
        help=f"how long a run may make no progress before it is a hang (default {timeout})",
    )
    add(
        "--import",
        dest="imports",
        metavar="MODULE",
        action="append",
        default=[],
        help="import this module or file right after torch on every rank, as for a device's back end",
    )
    add("--known", metavar="FILE", type=Path, help="the TOML file of known findings")
    add("--write-known", action="store_true", help="add this run's new findings to that file")
    add(
        "--seed",
        metavar="N|random",
        type=parsed(parsing.seed),
        default=0,
        help="of the perturbation with which a comparison measures noise; not the script's (default 0)",
    )
    add(
        "--out",
        metavar="DIR",
        type=Path,
        default=Path("autotest-report"),
        help="for report.json, report.html and each run's output (default autotest-report)",
    )


def add_watch(parser: argparse.ArgumentParser, parsed: Parsed) -> None:
    add_shared(parser, parsed, "at its own end", "never; a stall of 600 s is reported")
    parser.add_argument(
        "--record",
        action="store_true",
        help="keep the tensors of the first --steps steps (default 10), for compare",
    )


def add_compare(parser: argparse.ArgumentParser, parsed: Parsed) -> None:
    add_shared(parser, parsed, "10", "600")
    add, ranks = parser.add_argument, parsed(parsing.whole(1, _MOST_RANKS))
    add(
        "--reference",
        metavar="'COMMAND'|DIR",
        help="the run to compare with, or the --out of `watch --record` (default the same on one rank)",
    )
    add("--reference-ranks", metavar="N", type=ranks, help="as --ranks, for the reference")
    add(
        "--then",
        metavar="'COMMAND'",
        help="go on with the run under test after it has ended, as a resumed job does",
    )
    add("--then-ranks", metavar="N", type=ranks, help="as --ranks, for that command (default the same)")
    add(
        "--stop-after",
        metavar="K",
        type=parsed(parsing.whole(1)),
        help="kill the run under test at its first backward pass after step K",
    )


def add_search(parser: argparse.ArgumentParser, parsed: Parsed) -> None:
    add = parser.add_argument
    add(
        "--vary",
        metavar="NAME=a,b",
        type=_setting(is_for_both=False),
        action="append",
        default=[],
        help="a setting that must not change the result; the reference takes the first value. It goes where "
        "the command has {NAME}, or else into the environment; `ranks` is the number of ranks",
    )
    add(
        "--both",
        metavar="NAME=a,b",
        type=_setting(is_for_both=True),
        action="append",
        default=[],
        help="a setting that may change the result, so both runs get the same value",
    )
    add(
        "--time",
        metavar="SECONDS",
        type=parsed(parsing.seconds),
        default=600.0,
        help="after that, findings are only shrunk (default 600)",
    )
    add(
        "--jobs",
        metavar="N",
        type=parsed(parsing.whole(1, _MOST_JOBS)),
        default=1,
        help="comparisons at a time (default 1)",
    )
    add("--resume", action="store_true", help="go on with an unfinished search even if its code has changed")
    add_shared(parser, parsed, "10", "600")


def _setting(is_for_both: bool) -> Callable[[str], Setting]:
    """Unlike other options' values, these keep their spaces."""

    def parse(text: str) -> Setting:
        try:
            return Setting.parse(text, is_for_both)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text[:60]!r}: {error}") from None

    return parse


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """All after the first `--` is the user's, and goes into `words`."""
    at = words.index("--") if "--" in words else len(words)
    arguments, rest = parser.parse_known_args(words[:at])
    if at == len(words) or not words[at + 1 :]:
        parser.error("give the command after --, as in: -- python train.py")
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    arguments.words = words[at + 1 :]
    return arguments
