"""Put any exception into words, even one that cannot print itself."""

import os
import re
import traceback
from pathlib import Path
from typing import Any

PACKAGE = str(Path(__file__).parents[2]) + os.sep
_ADAPTERS = (f"{PACKAGE}_adapters", f"{PACKAGE}targets")  # through which every call of a target goes
_RELAYS = re.compile(r"[/\\]torch[/\\](_ops|_compile|_dynamo[/\\]eval_frame)\.py$|[/\\]contextlib\.py$")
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


def place_of(error: BaseException) -> str:
    """The innermost frame that is neither ours nor merely passes a call on, as `file:line`; or nothing."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [
        each for each in frames if not each.filename.startswith(PACKAGE) and not _RELAYS.search(each.filename)
    ]
    return f"{own[-1].filename}:{own[-1].lineno}" if own else ""


def error_text(error: BaseException) -> str:
    """The type, the message and the place. Where torch has wrapped an error, also that one's."""
    lines, inner = [_headline(error)[:1500]], error.__cause__
    if inner is not None and type(inner) is not type(error):
        lines.append(f"  from {_headline(inner)[:200].splitlines()[0]}")
    if place := (inner is not None and place_of(inner)) or place_of(error):
        lines.append(f"  at {place}")
    return "\n".join(lines)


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
