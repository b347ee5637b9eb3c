"""Files that are whole at every moment, however the run ends."""

import hashlib
import re
from pathlib import Path

from autotest._findings import Finding


def write_whole(path: Path, text: str) -> None:
    scratch = path.with_name(f".{path.name}.part")
    try:
        scratch.write_text(text, encoding="utf-8")
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def save_script(finding: Finding, folder: Path) -> None:
    """Move the script into a file. Its name is safe whatever the op's is, and depends on the content."""
    if finding.script is None:
        return
    stem = re.sub(r"[^A-Za-z0-9]+", "_", finding.op.rpartition(".")[2]).strip("_")[:40]
    path = (
        folder / f"repro_{stem}_{finding.kind}_{hashlib.sha256(finding.script.encode()).hexdigest()[:8]}.py"
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(finding.script, encoding="utf-8")
        finding.repro = str(path)
    except OSError as error:
        finding.no_script = f"it could not be saved: {error}"
    finding.script = None
