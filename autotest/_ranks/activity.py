"""What a worker is busy with, told from its Python stack, so that nothing in torch has to be patched.

A thread of the worker looks a few times a second and writes to its status. While the worker holds the GIL
that thread cannot run, and the leader reads a stack dump instead.
"""

import functools
import re
import sys
import threading
from collections.abc import Iterator
from enum import IntFlag
from time import monotonic, sleep  # by name, since a test may replace the functions of `time`
from types import FrameType

from autotest._core.imports import collector_paused
from autotest._ranks.status import WorkerStatus

_LOOK_SECONDS = 0.2
_ONE_TRACE = "_propagate_through_decomp"  # DTensor calls this once for each choice of the inputs' layouts


class Activity(IntFlag):
    """Several may hold at once: a compilation can trace a decomposition, which can import a module."""

    TRACING = 1  # DTensor derives a sharding rule from an op's decomposition
    COMPILING = 2
    BUILDING = 4  # inductor or `cpp_extension` makes native code
    IMPORTING = 8
    JUDGING = 16
    SHRINKING = 32


# Work that is slow the first time and then cached. It counts towards the budget instead of the timeout.
PREPARING = Activity.TRACING | Activity.COMPILING | Activity.BUILDING | Activity.IMPORTING

_MARKS = {  # patterns for "file:function"
    Activity.TRACING: r"tensor/_decompositions\.py:",
    Activity.COMPILING: r"_dynamo/convert_frame\.py:|_inductor/(compile_fx|codecache|async_compile)\.py:",
    Activity.BUILDING: r"_inductor/compile_fx\.py:compile_fx|cpp_extension\.py:_jit_compile",
    Activity.IMPORTING: r"^<frozen importlib",
    Activity.JUDGING: r"autotest/_engine/case/settle\.py:",
    Activity.SHRINKING: r"autotest/_engine/search/minimise\.py:",
}


@functools.lru_cache(maxsize=4096)
def _flags(file: str, function: str) -> int:
    return sum(flag for flag, mark in _MARKS.items() if re.search(mark, f"{file}:{function}"))


def activity_in(dump: str) -> Activity:
    """`dump` is what faulthandler wrote."""
    flags = 0
    for file, function in re.findall(r'File "(.*)", line \S+ in (.*)', dump):
        flags |= _flags(file, function)
    return Activity(flags)


def start_observing(status: WorkerStatus) -> None:
    threading.Thread(target=_observe, args=(status,), name="autotest activity", daemon=True).start()


def _observe(status: WorkerStatus) -> None:
    trace, since = None, 0.0
    while True:
        flags, innermost = _look()
        if innermost is not trace:
            trace, since = innermost, monotonic()
        status.set_activity(flags, 0.0 if trace is None else monotonic() - since)
        sleep(_LOOK_SECONDS)


def _look() -> tuple[int, FrameType | None]:
    """The flags of all threads, as a GPU's backward pass has its own, and the innermost `_ONE_TRACE`."""
    flags, innermost = 0, None
    # Before Python 3.12, a collection that starts while another thread's frames are read can deadlock.
    with collector_paused():
        for frame in _all_frames():
            code = frame.f_code
            flags |= _flags(code.co_filename, code.co_name)
            if innermost is None and code.co_name == _ONE_TRACE:
                innermost = frame
    return flags, innermost


def _all_frames() -> Iterator[FrameType]:
    tops = sys._current_frames()
    del tops[threading.get_ident()]  # a frame that held itself would keep all others until a collection
    frame: FrameType | None
    for frame in tops.values():
        while frame is not None:
            yield frame
            frame = frame.f_back
