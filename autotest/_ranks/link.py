"""Messages between workers, which also keep them in step.

Every meeting has a level. A rank that has given up on something (a collective, a step, a case) goes on
to the meeting of the next level. Ranks still waiting below see that at once and follow, and what they
had sent is dropped. So a rank that raises never leaves its peers blocked.
"""

import functools
import json
import os
from collections.abc import Iterable
from enum import IntEnum
from pathlib import Path
from typing import Any

from autotest._ranks.channel import Channel, encoded
from autotest._ranks.pipes import Pipe
from autotest._ranks.status import WorkerStatus

_BULK = 2 << 20  # bytes at a time


class Level(IntEnum):
    """What a meeting is about. A meeting of a higher level releases the ranks that wait at a lower one."""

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
    """One worker's connection to all others. It does not use the process group that is under test."""

    def __init__(self, store: Any, rank: int, size: int, status: WorkerStatus) -> None:
        self.rank, self.size, self.status = rank, size, status
        self.step: int | None = None  # collectives of different steps must not pair up
        self.refused: OutOfStep | None = None  # a collective that did not take place
        self._store = store
        self._peers = [peer for peer in range(size) if peer != rank]
        self._to: dict[int, Channel | Pipe] = {peer: self._channel(rank, peer) for peer in self._peers}
        self._from: dict[int, Channel | Pipe] = {peer: self._channel(peer, rank) for peer in self._peers}
        self._unread: dict[int, Any] = {}
        self._bulk = functools.cache(lambda sender, receiver: self._channel(sender, receiver, " bulk"))

    def _channel(self, sender: int, receiver: int, name: str = "") -> Channel:
        return Channel(self._store, f"{sender}>{receiver}{name}")

    def take_to_pipes(self, inbox: Path) -> None:
        """Switch to named pipes between the ranks of one machine, unless containers hide their files."""
        for peer in self._peers:
            os.mkfifo(f"{inbox}{peer}")
        inboxes = self.exchange(Level.STEP, "the making of pipes", str(inbox))
        visible = all(os.access(f"{inboxes[peer]}{self.rank}", os.W_OK) for peer in self._peers)
        if not all(self.exchange(Level.STEP, "the search for pipes", visible).values()):
            return
        for peer in self._peers:
            for ends, sender, receiver in ((self._to, self.rank, peer), (self._from, peer, self.rank)):
                ends[peer] = Pipe(f"{inboxes[receiver]}{sender}", self._channel(sender, receiver, " long"))

    def exchange(
        self,
        level: Level,
        tag: str,
        payload: Any = None,
        ranks: Iterable[int] | None = None,
        to: int | None = None,
    ) -> dict[int, Any]:
        """Meet `ranks` (by default all) at `tag`, and return what each brought, to all or only `to` one."""
        everyone = range(self.size) if ranks is None else sorted(ranks)
        self.status.set_waiting(True)
        try:
            message = encoded([level, tag, None if to == self.rank else payload])
            for peer in everyone:
                if peer != self.rank:
                    self._to[peer].write(message if to in (None, peer) else encoded([level, tag, None]))
            brought = {
                peer: payload if peer == self.rank else self._receive(peer, level, tag) for peer in everyone
            }
        finally:
            self.status.set_waiting(False)
        if level > Level.COLLECTIVE:
            self.refused = None
        return brought

    def send_bulk(self, peer: int, data: memoryview) -> None:
        """Bytes too many for a message. An exchange must have told the peer to expect them."""
        for start in range(0, len(data), _BULK):
            self._bulk(self.rank, peer).write(data[start : start + _BULK].tobytes())

    def receive_bulk(self, peer: int, room: memoryview) -> None:
        self.status.set_waiting(True)
        try:
            for start in range(0, len(room), _BULK):
                room[start : start + _BULK] = self._bulk(peer, self.rank).read()
        finally:
            self.status.set_waiting(False)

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
            message = self._unread.pop(peer, None) or json.loads(self._from[peer].read().decode())
            their_level, their_tag, payload = message
            if their_level < level:
                continue
            if their_level == level and their_tag == tag:
                return payload
            if their_level > level:
                self._unread[peer] = message
            raise OutOfStep(level, f"rank {self.rank} is at {tag}, but rank {peer} is at {their_tag}")
