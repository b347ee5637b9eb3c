"""The end of a message about a mistyped name."""

import difflib
from collections.abc import Sequence


def hint(given: str, names: Sequence[str], listed: Sequence[str] | None = None, quote: str = "") -> str:
    """The nearest of `names`. If none is near, all of them, or those that are to be `listed`."""
    if close := difflib.get_close_matches(given, names, 1):
        return f"did you mean {quote}{close[0]}{quote}?"
    return f"choose from {', '.join(names if listed is None else listed)}"
