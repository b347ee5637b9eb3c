"""Put any exception into words, even one that cannot print itself."""

import re
import traceback
from typing import Any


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


def is_expected(error: BaseException, expectation: tuple[Any, str | None]) -> bool:
    """Whether the error has the type, and matches the pattern, that `raises` was given."""
    kind, pattern = expectation
    return isinstance(error, kind) and (pattern is None or bool(re.search(pattern, message_of(error) or "")))
