"""How a script finds the user's modules without naming an absolute path."""

import ast
import os
import re
from collections.abc import Iterable
from pathlib import Path

_START = "sys.path[:0] = "


def path_line(roots: Iterable[str]) -> str:
    """It has absolute paths until the script's own folder is known."""
    return f"{_START}{list(roots)!r}"


def with_relative_paths(script: str, folder: Path) -> str:
    """Each root is named from the script, and from the working folder in case the script is moved."""

    def relative(match: re.Match[str]) -> str:
        roots = ast.literal_eval(match[1])
        beside = [
            f"os.path.join(os.path.dirname(__file__), {os.path.relpath(e, folder.resolve())!r})"
            for e in roots
        ]
        inside = [repr(os.path.relpath(each)) for each in roots if Path(each).is_relative_to(Path.cwd())]
        return f"{_START}[{', '.join([*beside, *inside])}]"

    return re.sub(rf"(?m)^{re.escape(_START)}(\[.*\])$", relative, script, count=1)
