"""The commands and their options. torch is imported only once the command line is known to be good."""

import argparse
import importlib
import io
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from autotest import __version__
from autotest._cli import diff, merge, script_options
from autotest._core.device_types import USUAL
from autotest._core.findings import PLANS, TASKS
from autotest._core.imports import collector_paused, users_module
from autotest._core.world import world
from autotest._engine import parsing
from autotest._engine.tokens import Token
from autotest._ranks.launchers import detect
from autotest._report.exit_status import ExitStatus
from autotest._report.stored.earlier import EarlierReports

_MOST_JOBS = 128
# Each is in the module of its name.
_CAMPAIGNS = {
    "sweep": "Sweep",
    "rules": "RuleSweep",
    "fuzz": "Fuzz",
    "models": "Models",
    "doctor": "Doctor",
    "watch": "Watch",
    "compare": "Compare",
    "search": "Search",
}
_DEVICES = f"{', '.join(USUAL)} or another accelerator"
_FLOATS = ("float32", "float64", "float16", "bfloat16")
_DTYPES = (*_FLOATS, "complex64", "complex128", "int64", "int32", "int16", "int8", "uint8", "bool")


def _parsed(convert: Callable[[str], Any]) -> Callable[[str], Any]:
    """argparse would drop the reason that a `ValueError` gives."""

    def parse(text: str) -> Any:
        try:
            return convert(text.strip())
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text[:60]!r}: {error}") from None

    return parse


def _dtypes(text: str, choices: tuple[str, ...] = _DTYPES) -> list[str]:
    names = [word.strip().removeprefix("torch.") for word in text.split(",")]
    if not set(names) <= set(choices):
        raise ValueError(f"choose from {', '.join(choices)}")
    return names


def _shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count)):
        raise ValueError("must be I/N, with I from 1 to N")
    return int(index), int(count)


def _seed(text: str) -> str:
    parsing.seed(text)
    return text  # a run that resumes keeps the random seed that it had


def _some_of(known: tuple[str, ...]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = [word.strip().lower() for word in text.split(",")]
        if not set(names) <= set(known):
            raise ValueError(f"choose from {', '.join(known)}")
        return names

    return parse


def _add_device(parser: argparse.ArgumentParser, default: str | None, default_text: str) -> None:
    add = parser.add_argument
    add("--device", metavar="TYPE", default=default, help=f"{_DEVICES} (default {default_text})")
    add(
        "--import",
        dest="imports",
        metavar="MODULE",
        action="append",
        default=[],
        help="first import this module or file on every rank, as for a back end that does not load by itself",
    )


def _load_device(arguments: argparse.Namespace) -> None:
    """torch may know the type of `--device` only after `--import`."""
    world.imports = tuple(users_module("--import", given).__name__ for given in arguments.imports)
    if arguments.device is not None:
        try:
            arguments.device = _parsed(parsing.device)(arguments.device)
        except argparse.ArgumentTypeError as error:
            raise ValueError(f"--device {error}; if its back end must be imported, add --import") from None


def _add_ops(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("ops", nargs="*", metavar="OP", help="names of OpInfos, or globs such as 'linalg.*' (default all)")
    add(
        "--ops-from",
        metavar="MODULE",
        action="append",
        default=[],
        help="a module, or its file, with your OpInfos or rules; without OP or --rules, only those run",
    )
    add("--mesh", metavar="AxB", type=_parsed(parsing.mesh), help="every case uses this mesh, such as 2x2")
    add("--target", metavar="NAME", type=_parsed(parsing.target), default="dtensor", help="(default dtensor)")
    _add_shared(parser)


def _add_models(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "names",
        nargs="*",
        metavar="NAME",
        help="model types, globs, config.json files or hub ids (default all types)",
    )
    add(
        "--plan",
        metavar="tp,ep,fsdp",
        type=_parsed(_some_of(PLANS)),
        action="extend",
        default=[],
        help="one or several, with commas (default each that a model has)",
    )
    add(
        "--task",
        metavar="train,generate",
        type=_parsed(_some_of(TASKS)),
        action="extend",
        default=[],
        help="one or both, with a comma (default both)",
    )
    add(
        "--dtype",
        metavar="NAME",
        type=_parsed(lambda text: _dtypes(text, _FLOATS)),
        action="extend",
        default=[],
        help="one or several, with commas (default float32)",
    )
    add(
        "--cases",
        metavar="N",
        type=_parsed(parsing.whole(1)),
        help="at most this many for each model, plan and task; 1 varies no option (default all)",
    )
    add(
        "--shard", metavar="I/N", type=_parsed(_shard), default=(1, 1), help="every Nth plan, from the Ith on"
    )
    add("--target", choices=["dtensor"], default="dtensor", help="(the only one that transformers runs on)")
    parser.set_defaults(mesh=None)
    _add_shared(parser)


def _add_doctor(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--ranks",
        metavar="N",
        type=_parsed(parsing.whole(1)),
        help="how many, without a launcher (default one for each device, and at least 2)",
    )
    _add_device(parser, None, "this machine's accelerator, or else cpu")
    add(
        "--timeout",
        metavar="SECONDS",
        type=_parsed(parsing.seconds),
        default=10.0,
        help="per case, and so how long the planted hang lasts (default 10)",
    )
    parser.set_defaults(mesh=None, replay=None, known=None, write_known=False, resume=False)
    parser.set_defaults(jobs=1, seed="0", target="dtensor", dtype=[])


def _add_shared(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--ranks",
        metavar="N",
        type=_parsed(parsing.whole(1)),
        help="how many, without a launcher (default 2)",
    )
    add(
        "--jobs",
        metavar="N",
        type=_parsed(parsing.whole(1, _MOST_JOBS)),
        help="teams of ranks that share the work (default as many as the cores or devices allow)",
    )
    add("--seed", metavar="N|random", type=_parsed(_seed), default="0", help="(default 0)")
    _add_device(parser, "cpu", "cpu")
    add(
        "--timeout",
        metavar="SECONDS",
        type=_parsed(parsing.seconds),
        default=20.0,
        help="per case (default 20); an op or a round gets three times that for tracing and compiling",
    )
    add("--known", metavar="FILE", type=Path, help="the TOML file of known findings")
    add("--write-known", action="store_true", help="add this run's new findings to that file")
    add("--replay", metavar="TOKEN", type=_parsed(Token.decode), help="run only the case of this token")
    add("--resume", action="store_true", help="go on with an unfinished run even if its code has changed")
    add(
        "--out",
        metavar="DIR",
        type=Path,
        default=Path("autotest-report"),
        help="for report.json, report.html and the scripts (default autotest-report)",
    )


def _parsers() -> dict[str, argparse.ArgumentParser]:
    about = {
        **script_options.SCRIPT_COMMANDS,
        "sweep": "Try single ops on varied samples, in every kind of layout, forward and backward.",
        "fuzz": "Try short random programs whose intermediate results stay distributed.",
        "models": "Check the parallel plans of Hugging Face transformers on tiny models.",
        "diff": "Say what broke and what got fixed between two reports.",
        "merge": "Make one report from those of a command's shards.",
        "doctor": "Show on your launcher and devices that a sound op passes and planted faults are caught.",
    }
    top = argparse.ArgumentParser(
        "autotest", description="Find silently wrong numbers in distributed training."
    )
    top.add_argument("--version", action="version", version=f"autotest {__version__}")
    commands = top.add_subparsers(dest="command", required=True)
    parsers = {
        name: commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        for name, text in about.items()
    }
    _add_ops(sweep := parsers["sweep"])
    sweep.add_argument(
        "--dtype",
        metavar="NAME",
        type=_parsed(_dtypes),
        action="extend",
        default=[],
        help="one or several, with commas (default float32, with a few cases of int64)",
    )
    sweep.add_argument(
        "--cases", metavar="N", type=_parsed(parsing.whole(1)), help="for each op (default by its samples)"
    )
    sweep.add_argument(
        "--reference",
        choices=("torch", "numpy"),
        default="torch",
        help="numpy judges each op that has a counterpart against that, also in complex64 (default torch)",
    )
    sweep.add_argument(
        "--rules",
        action="store_true",
        help="sweep the target's sharding rules; OP is then a name or glob such as 'aten._foreach_*'",
    )
    sweep.add_argument("--errors", action="store_true", help="try the calls that must raise, and no others")
    sweep.add_argument("--graph", metavar="BACKEND", help="also compile a few cases of each op with it")
    sweep.add_argument(
        "--graph-cases",
        metavar="N",
        type=_parsed(parsing.whole(1)),
        help="how many cases of each op --graph compiles, distinct layouts first (default 3)",
    )
    sweep.add_argument("--modules", action="store_true", help="also the modules of torch's module_db")
    sweep.add_argument(
        "--shard", metavar="I/N", type=_parsed(_shard), default=(1, 1), help="every Nth op, from the Ith on"
    )
    _add_ops(fuzz := parsers["fuzz"])
    fuzz.add_argument(
        "--time", metavar="SECONDS", type=_parsed(parsing.seconds), default=60.0, help="how long (default 60)"
    )
    fuzz.set_defaults(modules=False, dtype=[])
    _add_models(parsers["models"])
    _add_doctor(parsers["doctor"])
    script_options.add_watch(parsers["watch"], _parsed)
    script_options.add_compare(parsers["compare"], _parsed)
    script_options.add_search(parsers["search"], _parsed)
    diff.add_arguments(parsers["diff"])
    merge.add_arguments(parsers["merge"])
    return {"": top, **parsers}


def _reports_to_come(command: str, arguments: argparse.Namespace) -> list[Path]:
    launch = detect()
    if command in ("diff", "merge", "doctor") or (launch and launch.rank):
        return []
    return [arguments.out / "report.json", arguments.out / "report.html"]


def main(argv: Sequence[str] | None = None) -> int:
    words, parsers = list(sys.argv[1:] if argv is None else argv), _parsers()
    if not words or not words[0] or words[0] not in parsers:
        parsers[""].parse_args(words)  # which gives the help, the version or an error, and exits
    command = words[0]
    if command in script_options.SCRIPT_COMMANDS:
        arguments = script_options.parse(parsers[command], words[1:])
    else:
        arguments = parsers[command].parse_intermixed_args(words[1:])
    if isinstance(sys.stdout, io.TextIOWrapper):  # a finding's text may be more than the terminal can show
        sys.stdout.reconfigure(errors="backslashreplace")
    earlier = EarlierReports(_reports_to_come(command, arguments))  # before the seconds of importing torch
    try:
        if command in ("diff", "merge"):
            return (diff if command == "diff" else merge).run(arguments)
        name = "rules" if getattr(arguments, "rules", False) else command
        with collector_paused():
            if command not in script_options.SCRIPT_COMMANDS:  # whose own processes run nothing on a device
                _load_device(arguments)
            module = importlib.import_module(f"autotest._cli.{name}")
        campaign = getattr(module, _CAMPAIGNS[name])(arguments)
    except ValueError as error:
        print(f"autotest {command}: error: {error}", file=sys.stderr)
        earlier.restore()
        return ExitStatus.USAGE_ERROR
    except KeyboardInterrupt:
        return ExitStatus.INTERRUPTED
    else:
        return campaign.run()
    finally:
        earlier.discard()
