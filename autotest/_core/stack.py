"""Spare the costs of a deep Python stack. Under pytest, a call of the target starts some 80 frames down."""

import sys
from collections.abc import Callable
from typing import Any

_SLOTS = 1 << 16  # for which CPython takes a block of 1 MiB, and leaves half of it to later frames
_FRAMES_OF_A_SCRIPT = 10


def with_room_for_frames(function: Callable[..., Any], *args: Any) -> Any:
    """Call the function, whose frames and those of its callees then all lie in one block of memory.

    CPython keeps frames in blocks of 16 KiB. Each call that crosses the end of one maps a new block, and
    unmaps it on return. A frame that is too large for such a block gets a larger one.
    """
    return function(*args)


with_room_for_frames.__code__ = with_room_for_frames.__code__.replace(co_stacksize=_SLOTS)


class ShortStackTraces:
    """A context in which `traceback` reads only as many frames as a script would have.

    Whenever DTensor works out a sharding, torch notes the stack in case of an error, and looks at the file of
    each frame. The traceback of an exception that leaves the context is whole.
    """

    def __enter__(self) -> None:
        self._limit = getattr(sys, "tracebacklimit", None)
        sys.tracebacklimit = _FRAMES_OF_A_SCRIPT

    def __exit__(self, *_: object) -> None:
        if self._limit is None:
            del sys.tracebacklimit
        else:
            sys.tracebacklimit = self._limit
