"""Compile `device.cpp` for the installed torch, unless that has been done. It also runs as a script."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

SOURCE = Path(__file__).with_name("device.cpp")
BUILD = Path(__file__).parents[2] / "build" / "stand_in"


class NoCompiler(Exception):
    pass


def library():
    """The path of the compiled library. Its name changes with the source and with torch."""
    torch = Path(find_spec("torch").origin).parent
    key = hashlib.sha256(f"{torch} {version('torch')} {SOURCE.read_text()}".encode()).hexdigest()
    path = BUILD / f"{key[:16]}.so"
    if not path.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        with (BUILD / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # ranks and test workers may all come at once
            if not path.exists():
                _compile(torch, path)
    return path


def _compile(torch, path):
    compiler, unfinished = os.environ.get("CXX", "g++"), path.with_suffix(".part")
    if not shutil.which(compiler):
        raise NoCompiler(
            f"the tests' stand-in accelerator needs a C++20 compiler, and {compiler} is missing; "
            "install g++, or name another compiler in CXX"
        )
    compiling = ["-std=c++20", "-shared", "-fPIC", "-isystem", torch / "include", SOURCE]
    linking = [f"-L{torch / 'lib'}", "-lc10", "-ltorch_cpu", "-o", unfinished]
    subprocess.run([compiler, *compiling, *linking], check=True, timeout=900)
    unfinished.rename(path)


if __name__ == "__main__":
    try:
        library()
    except NoCompiler as error:
        sys.exit(str(error))
