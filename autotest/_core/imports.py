"""Import torch and its like in less time, and the modules that a command line names."""

import gc
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType


@contextmanager
def collector_paused() -> Iterator[None]:
    """Their objects all last, yet the garbage collector would spend a quarter of the import on them."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def users_module(option: str, given: str) -> ModuleType:
    """Import a module by its name, as seen from the working folder, or by the path of its file."""
    path = Path(given)
    folder, name = (path.parent, path.stem) if path.suffix == ".py" else (Path(), given)
    if path.suffix == ".py" and not path.is_file():
        raise ValueError(f"{option}={given}: no such file")
    if str(folder.resolve()) not in sys.path:
        sys.path.insert(0, str(folder.resolve()))
    try:
        module = importlib.import_module(name)
    except Exception as error:
        raise ValueError(f"{option}={given}: importing it raised {type(error).__name__}: {error}") from error
    if path.suffix == ".py" and Path(module.__file__ or "").resolve() != path.resolve():
        raise ValueError(f"{option}={given}: another module is called {name!r} already; rename the file")
    return module
