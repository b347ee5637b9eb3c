"""Python imports this at its start, in each process that has this folder on `PYTHONPATH`."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _run(spec: importlib.machinery.ModuleSpec | None) -> None:
    if spec and spec.loader:
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start_probe() -> None:
    """The package is loaded by its path, since this environment need not have it."""
    if "autotest" not in sys.modules:
        _run(importlib.util.spec_from_file_location("autotest", _HERE.rsplit(os.sep, 3)[0] + "/__init__.py"))
    importlib.import_module("autotest._recording.script.start").start()


sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
try:
    if sys.hexversion >= 0x030A0000:  # a script may call tools that run on an older Python
        _start_probe()
finally:
    _run(importlib.machinery.PathFinder.find_spec("sitecustomize"))  # the user's own, which this one hides
