"""Save a finding's script in a file."""

import hashlib
import re
from pathlib import Path

from autotest._core.disk import cannot_write, write_whole
from autotest._core.findings import Finding, Tally
from autotest._report.scripts.paths import with_relative_paths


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
