"""JSON messages through the store, from one writer to one reader. Nothing in the store is ever pickled.

TCPStore has queues of its own, but their server never forgets a wait: a reader of two queues is woken
for the wrong one. So each message gets a numbered key.
"""

import json
from typing import Any

_PART = 4 << 20  # TCPStore refuses values past 8 MiB
_ENCODER = json.JSONEncoder(default=vars, check_circular=False, separators=(",", ":"))


def encoded(message: Any) -> bytes:
    """One line of JSON, with dataclasses as objects."""
    return _ENCODER.encode(message).encode()


class Channel:
    """Each end makes its own, with the same name."""

    def __init__(self, store: Any, name: str) -> None:
        self._store, self._name = store, name
        self._count = 0

    def _next_key(self) -> str:
        self._count += 1
        return f"{self._name}#{self._count}"

    def send(self, message: Any) -> None:
        self.write(encoded(message))

    def receive(self) -> Any:
        """The next message, waiting for it."""
        return json.loads(self.read())

    def write(self, data: bytes) -> None:
        for start in range(0, len(data), _PART):
            more = start + _PART < len(data)
            self._store.set(self._next_key(), (b"+" if more else b".") + data[start : start + _PART])

    def read(self) -> bytes:
        parts: list[bytes] = []
        while not parts or parts[-1].startswith(b"+"):
            key = self._next_key()
            parts.append(self._store.get(key))
            self._store.delete_key(key)
        return b"".join(part[1:] for part in parts)


class ToLeader:
    """The leader hears many writers, so each also leaves a note, in the one queue that there is."""

    NOTES = "notes for the leader"

    def __init__(self, store: Any, sender: str) -> None:
        self._store, self._sender = store, sender
        self._channel = Channel(store, f"from {sender}")

    def tell(self, what: str, **details: Any) -> None:
        self._channel.send({"what": what, **details})
        self._store.queue_push(self.NOTES, self._sender)
