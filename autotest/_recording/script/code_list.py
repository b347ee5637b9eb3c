"""The files of the modules that a script has loaded. A search resumes only while those stay the same."""

import os
import sys
from pathlib import Path
from types import ModuleType


class CodeList:
    """Many processes append to one file. Without a `path` this does nothing."""

    def __init__(self, path: str) -> None:
        self._path, self._count = path, 0
        self._listed: set[str] = set()

    def update(self) -> None:
        if not self._path or len(sys.modules) == self._count:
            return
        modules = list(sys.modules.values())
        # A lazy module imports on any usual access, even to its `__dict__`.
        names = (
            object.__getattribute__(own, "__dict__") for own in modules if issubclass(type(own), ModuleType)
        )
        files = {file for own in names if isinstance(file := own.get("__file__"), str)} - self._listed
        with open(self._path, "ab", buffering=0) as listing:
            listing.write(b"".join(os.fsencode(os.path.abspath(file)) + b"\0" for file in files))
        self._count = len(modules)
        self._listed |= files


def read_code_list(path: Path) -> set[str]:
    return {os.fsdecode(file) for file in path.read_bytes().split(b"\0") if file} if path.exists() else set()
