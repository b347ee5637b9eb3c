"""One terminal for the ranks' output and our own messages, in which none of them cuts into another's line."""

import os
import select
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TextIO

_FOR_LINE_END = 0.2  # seconds, after which a prompt or a progress bar is shown as it is
_lock = threading.Lock()
_is_line_open = False


def whole_lines(source: int) -> Iterator[bytes]:
    """What comes from a pipe. An unbuffered `print` writes each word by itself, and those are joined."""
    held, deadline = b"", 0.0
    while True:
        left = deadline - time.monotonic()
        if held and (left <= 0 or not select.select([source], [], [], left)[0]):
            yield held
            held = b""
        if not (data := os.read(source, 1 << 16)):
            break
        lines, newline, rest = (held + data).rpartition(b"\n")
        if newline or not held:
            deadline = time.monotonic() + _FOR_LINE_END
        if newline:
            yield lines + newline
        held = rest
    if held:
        yield held


def pass_on(data: bytes, stream: TextIO) -> None:
    """A terminal that has gone must not end the user's job."""
    global _is_line_open
    with _lock, suppress(OSError, ValueError):
        _is_line_open = not data.endswith(b"\n")
        stream.buffer.write(data)
        stream.buffer.flush()


def show(text: str) -> None:
    """A message of ours, on lines of its own."""
    global _is_line_open
    with _lock, suppress(OSError):
        sys.stdout.write(f"\n{text}\n" if _is_line_open else f"{text}\n")
        sys.stdout.flush()
        _is_line_open = False
