"""Messages between workers, which also keep them in step.

Every meeting has a level. A rank that has given up on something (a collective, a step, a case) goes on
to the meeting of the next level. Ranks still waiting below see that at once and follow, and what they
had sent is dropped. So a rank that raises never leaves its peers blocked.
"""

import json
from collections.abc import Iterable
from enum import IntEnum
from typing import Any

from autotest.ranks.beacon import Beacon

_CHUNK = 4 << 20  # TCPStore refuses values past 8 MiB


class Level(IntEnum):
    COLLECTIVE = 0
    STEP = 1
    CASE = 2
    OUTER_CASE = 3  # the body of a @globaltest, which may run whole cases
    CALL = 4  # the phases of a test, each met at its start
    TEARDOWN = 5
    END = 6


class OutOfStep(BaseException):
    """Another rank is somewhere else. Not an `Exception`, so that code under test does not swallow it."""

    def __init__(self, level: Level, message: str) -> None:
        super().__init__(message)
        self.level = level


def push(store: Any, key: str, message: Any) -> None:
    """Add JSON to a queue in the store. Nothing in the store is ever pickled."""
    data = json.dumps(message, default=vars).encode()
    for start in range(0, len(data), _CHUNK):
        more = start + _CHUNK < len(data)
        store.queue_push(key, (b"+" if more else b".") + data[start : start + _CHUNK])


def pop(store: Any, key: str) -> Any:
    """The next message from a queue with one writer, waiting for it."""
    chunks = [store.queue_pop(key)]
    while chunks[-1].startswith(b"+"):
        chunks.append(store.queue_pop(key))
    return json.loads(b"".join(chunk[1:] for chunk in chunks))


class Link:
    def __init__(self, store: Any, rank: int, size: int, beacon: Beacon) -> None:
        self.rank, self.size, self.beacon = rank, size, beacon
        self.step: int | None = None  # collectives of different steps must not pair up
        self.refused: OutOfStep | None = None  # a collective that did not take place
        self.exchanges = 0
        self._store = store
        self._unread: dict[int, Any] = {}

    def exchange(
        self, level: Level, tag: str, payload: Any = None, ranks: Iterable[int] | None = None
    ) -> dict[int, Any]:
        """Meet `ranks` (by default all) at `tag`, and return what each of them brought."""
        everyone = range(self.size) if ranks is None else sorted(ranks)
        self.exchanges += level > Level.COLLECTIVE
        self.beacon.set_waiting(True)
        try:
            for peer in everyone:
                if peer != self.rank:
                    push(self._store, f"{self.rank}>{peer}", [level, tag, payload])
            brought = {
                peer: payload if peer == self.rank else self._receive(peer, level, tag) for peer in everyone
            }
        finally:
            self.beacon.set_waiting(False)
        if level > Level.COLLECTIVE:
            self.refused = None
        return brought

    def before_collective(self, description: str, ranks: Iterable[int]) -> None:
        """Return only if all `ranks` are about to enter the same collective."""
        if self.refused is None:
            try:
                self.exchange(Level.COLLECTIVE, f"{description} at {self.step}", ranks=ranks)
                return
            except OutOfStep:
                self.refused = OutOfStep(Level.COLLECTIVE, f"entered {description}")
        raise self.refused

    def _receive(self, peer: int, level: Level, tag: str) -> Any:
        while True:
            message = self._unread.pop(peer, None) or pop(self._store, f"{peer}>{self.rank}")
            their_level, their_tag, payload = message
            if their_level < level:
                continue
            if their_level == level and their_tag == tag:
                return payload
            if their_level > level:
                self._unread[peer] = message
            raise OutOfStep(level, f"rank {self.rank} is at {tag}, but rank {peer} is at {their_tag}")
