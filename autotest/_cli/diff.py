"""`autotest diff OLD NEW`: what broke and what got fixed between two reports. It imports no torch."""

import argparse
from pathlib import Path

from autotest._report.exit_status import ExitStatus
from autotest._report.stored.diff import BREAKS, changes, why_not_comparable
from autotest._report.stored.reading import read_report
from autotest._report.text.diff import diff_lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", type=Path, help="the earlier report.json, or its folder")
    parser.add_argument("new", metavar="NEW", type=Path, help="the later report.json, or its folder")


def run(arguments: argparse.Namespace) -> int:
    """Raises ValueError for a file that is no report."""
    old, new = read_report(arguments.old), read_report(arguments.new)
    found = changes(old, new)
    print("\n".join(diff_lines(old, new, found)))
    if any(change.trend in BREAKS for change in found):
        return ExitStatus.FAILED
    return ExitStatus.NOTHING_COMPARED if why_not_comparable(old, new) else ExitStatus.OK
