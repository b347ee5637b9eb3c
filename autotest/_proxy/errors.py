"""Put any exception into words, even one that cannot print itself."""

import os
import re
import traceback
from pathlib import Path
from typing import Any

PACKAGE = str(Path(__file__).parents[1]) + os.sep
_ADAPTERS = (f"{PACKAGE}_adapters", f"{PACKAGE}targets")  # through which every call of a target goes
_SLIPS = (AssertionError, AttributeError, LookupError, NameError, TypeError)


def message_of(error: BaseException) -> str | None:
    """`str(error)`, or None if that raises."""
    try:
        return str(error)
    except BaseException:
        return None


def _headline(error: BaseException) -> str:
    message = message_of(error)
    text = f"{type(error).__name__}: {'(its __str__ raises)' if message is None else message.strip()}"
    members = getattr(error, "exceptions", None)  # of an exception group
    if isinstance(members, tuple) and all(isinstance(each, BaseException) for each in members):
        text += f" [{'; '.join(map(_headline, members))}]"
    return text.encode(errors="backslashreplace").decode()


def error_text(error: BaseException) -> str:
    """The type, the message and the innermost frame."""
    frames = traceback.extract_tb(error.__traceback__)
    where = f"\n  at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return f"{_headline(error)[:1500]}{where}"


def is_our_bug(error: BaseException) -> bool:
    """Whether it is a programming error that never left autotest's own code, so no target can be at fault."""
    files = (frame.filename for frame in traceback.extract_tb(error.__traceback__))
    return isinstance(error, _SLIPS) and all(
        at.startswith(PACKAGE) and not at.startswith(_ADAPTERS) for at in files
    )


def our_bug_text(error: BaseException) -> str:
    frames = "".join(traceback.format_exception(error, limit=-4))[-3000:].rstrip()
    return f"autotest itself failed, which says nothing about the target. Please report this:\n{frames}"


def is_expected(error: BaseException, expectation: tuple[Any, str | None]) -> bool:
    """Whether the error has the type, and matches the pattern, that `raises` was given."""
    kind, pattern = expectation
    return isinstance(error, kind) and (pattern is None or bool(re.search(pattern, message_of(error) or "")))
