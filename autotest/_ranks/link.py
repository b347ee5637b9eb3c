"""Messages between workers, which also keep them in step.

Every meeting has a level. A rank that has given up on something (a collective, a step, a case) goes on
to the meeting of the next level. Ranks still waiting below see that at once and follow, and what they
had sent is dropped. So a rank that raises never leaves its peers blocked.
"""

from collections.abc import Iterable
from enum import IntEnum
from typing import Any

from autotest._ranks.beacon import Beacon
from autotest._ranks.channel import Channel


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

    def __init__(self, level: Level, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.level, self.ranks = level, list(ranks)


class Link:
    def __init__(self, store: Any, rank: int, size: int, beacon: Beacon) -> None:
        self.rank, self.size, self.beacon = rank, size, beacon
        self.step: int | None = None  # collectives of different steps must not pair up
        self.refused: OutOfStep | None = None  # a collective that did not take place
        self.exchanges = 0
        self._to = [Channel(store, f"{rank}>{peer}") for peer in range(size)]
        self._from = [Channel(store, f"{peer}>{rank}") for peer in range(size)]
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
                    self._to[peer].send([level, tag, payload])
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
                self.refused = OutOfStep(Level.COLLECTIVE, f"entered {description}", ranks)
        raise self.refused

    def _receive(self, peer: int, level: Level, tag: str) -> Any:
        while True:
            message = self._unread.pop(peer, None) or self._from[peer].receive()
            their_level, their_tag, payload = message
            if their_level < level:
                continue
            if their_level == level and their_tag == tag:
                return payload
            if their_level > level:
                self._unread[peer] = message
            raise OutOfStep(level, f"rank {self.rank} is at {tag}, but rank {peer} is at {their_tag}")
