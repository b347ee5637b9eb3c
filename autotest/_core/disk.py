"""Write files that are whole at every moment, and say clearly why one could not be written."""

import errno
import os
import re
import shutil
from pathlib import Path

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_full(error: BaseException) -> bool:
    """Whether the error says that a disk, a quota or the limit on a file's size has been reached."""
    return isinstance(error, OSError) and error.errno in _NO_ROOM


def cannot_write(what: Path | str, error: OSError) -> str:
    return f"cannot write {what}: {error.strerror or error}"


def write_whole(path: Path, content: str | bytes) -> None:
    """If this raises, the file is as it was. A link stays a link, and a device is written to directly."""
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    if path.exists() and not path.is_file():
        path.write_bytes(data)
        return
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        scratch.write_bytes(data)
        if path.exists():
            shutil.copymode(path, scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def package_path(file: str) -> str:
    """The path from the installed package on, or else from the working folder, as on any other machine."""
    *home, inside = re.split(r"[/\\](?:site|dist)-packages[/\\]", file)
    return inside if home else file.removeprefix(os.getcwd() + os.sep)
