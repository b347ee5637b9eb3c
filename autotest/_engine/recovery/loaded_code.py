"""Fingerprints of the code that a process has loaded. They prove that a run which resumes tests the same."""

import hashlib
import os
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from typing import Any

Fingerprints = list[tuple[str, str]]  # each file with its fingerprint

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_MOST_HASHED = 16 << 20  # bytes


def is_installed(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) or "site-packages" in file or "dist-packages" in file


def fingerprint(file: str) -> str:
    """A file's hash, or nothing if it is gone. For gigabytes of installed files, size and time stand in."""
    try:
        status = os.stat(file)
        if is_installed(file) or status.st_size > _MOST_HASHED:
            return f"{status.st_size} {status.st_mtime_ns}"
        return hashlib.sha256(Path(file).read_bytes()).hexdigest()
    except OSError:
        return ""


class _LoadedCode:
    """Takes a Python file's fingerprint as it is run, so a later edit is not mistaken for what was tested."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._untold: Fingerprints = []
        self._is_watching = False

    def watch(self) -> None:
        """From now on. A forked process goes on with its parent's watch."""
        if self._is_watching:
            return
        self._is_watching = True
        for name, module in list(sys.modules.items()):
            # Through `__dict__`, since a lazy module imports on any other access.
            if name != "__main__" and isinstance(
                file := getattr(module, "__dict__", {}).get("__file__"), str
            ):
                self._note(file)

        def hear(event: str, arguments: tuple[Any, ...]) -> None:
            if event == "exec":  # of an import, and also of `runpy` and the like
                self._note(getattr(arguments[0], "co_filename", ""))

        sys.addaudithook(hear)

    def news(self) -> Fingerprints:
        """The Python files and the shared libraries that have been loaded since the last call."""
        with suppress(OSError):  # only Linux has this file
            for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
                _, permissions, _, _, _, *file = line.split(maxsplit=5)
                if "x" in permissions and file:
                    self._note(file[0])
        news, self._untold = self._untold, []
        return news

    def _note(self, file: str) -> None:
        if file not in self._seen:
            self._seen.add(file)
            if found := fingerprint(file):
                self._untold.append((os.path.abspath(file), found))


loaded_code = _LoadedCode()
