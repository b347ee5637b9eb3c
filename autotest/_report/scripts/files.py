"""Save a finding's script in a file, from which it finds the user's modules without an absolute path."""

import ast
import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from autotest._core.disk import cannot_write, write_whole
from autotest._core.findings import Finding, Tally

_PATH_LINE = "sys.path[:0] = "


def save_scripts(tally: Tally, folder: Path) -> None:
    """Move the scripts into files. One that cannot be written whole leaves no file, and the tally says so."""
    for finding in tally.findings:
        if finding.script is not None:
            path = folder / _name(finding, finding.script)
            try:
                write_whole(path, with_relative_paths(finding.script, folder))
                finding.repro = str(path)
            except OSError as error:
                tally.unwritten.append(cannot_write(path, error))
                finding.no_script = f"it could not be saved as {path}: {error.strerror}"
            finding.script = None


def _name(finding: Finding, script: str) -> str:
    """The script's file name. It is safe whatever the op's name is, and depends on the content."""
    name = (
        finding.op.split(".", 3)[-1] if finding.op.startswith("torch.ops.") else finding.op.rpartition(".")[2]
    )
    stem = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:40]
    digest = hashlib.sha256(script.encode(errors="backslashreplace")).hexdigest()
    return f"repro_{stem}_{finding.kind}_{digest[:8]}.py"


def path_line(roots: Iterable[str]) -> str:
    """The line that sets `sys.path`. It has absolute paths until the script's own folder is known."""
    return f"{_PATH_LINE}{list(roots)!r}"


def with_relative_paths(script: str, folder: Path) -> str:
    """Each root is named from the script, and from the working folder in case the script is moved."""

    def relative(match: re.Match[str]) -> str:
        roots = ast.literal_eval(match[1])
        beside = [
            f"os.path.join(os.path.dirname(__file__), {os.path.relpath(root, folder.resolve())!r})"
            for root in roots
        ]
        inside = [repr(os.path.relpath(root)) for root in roots if Path(root).is_relative_to(Path.cwd())]
        return f"{_PATH_LINE}[{', '.join([*beside, *inside])}]"

    return re.sub(rf"(?m)^{re.escape(_PATH_LINE)}(\[.*\])$", relative, script, count=1)
