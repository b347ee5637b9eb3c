"""How a run ends, given the outcomes of its tests."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

NOTHING_COMPARED_TEXT = "nothing was compared, so the run cannot pass"


class ExitStatus(IntEnum):
    """Those of the commands. pytest's own 0, 1 and 5 mean the same."""

    OK = 0
    FAILED = 1
    USAGE_ERROR = 2
    RANKS_LOST = 3
    UNWRITTEN = 4
    NOTHING_COMPARED = 5
    INTERRUPTED = 130


def exit_status(tests: Sequence[dict[str, Any]]) -> ExitStatus:
    """The status of a finished run, from the entries of its report."""
    if any(test["outcome"] == "failed" for test in tests):
        return ExitStatus.FAILED
    return ExitStatus.OK if any(test["compared"] for test in tests) else ExitStatus.NOTHING_COMPARED
