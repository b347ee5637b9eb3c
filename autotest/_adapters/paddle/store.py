"""The key-value store through which Paddle's ranks find each other, as a program of its own.

Paddle's own server listens on all interfaces, on a port that must be chosen in advance. This one serves a
socket that is bound already. It is a process, since Paddle holds the GIL while it waits for a key.
"""

import socket
import struct
import sys
import threading
from contextlib import suppress

_ADD, _GET, _CHECK, _SET, _WAIT = range(5)
_STOP_WAIT, _READY, _NOT_READY = 1, 2, 3


def _talk(client: socket.socket, values: dict[bytes, bytes], changed: threading.Condition) -> None:
    stream = client.makefile("rb")

    def number(form: str) -> int:
        return struct.unpack(form, stream.read(struct.calcsize(form)))[0]

    with client, suppress(struct.error, ConnectionError):  # the rank has gone
        while True:
            command, key = number("i"), stream.read(number("N"))
            amount = number("q") if command == _ADD else 0
            value = stream.read(number("N")) if command == _SET else b""
            with changed:
                if command == _ADD:
                    values[key] = b"%d" % (int(values.get(key, 0)) + amount)
                    client.sendall(struct.pack("q", int(values[key])))
                elif command == _SET:
                    values[key] = value
                elif command == _CHECK:
                    client.sendall(struct.pack("i", _READY if key in values else _NOT_READY))
                elif command in (_GET, _WAIT):
                    while key not in values:
                        changed.wait()
                    found = struct.pack("N", len(values[key])) + values[key]
                    client.sendall(found if command == _GET else struct.pack("i", _STOP_WAIT))
                else:
                    raise ValueError(f"Paddle sent the unknown store command {command}")
                changed.notify_all()


def _accept(listener: socket.socket) -> None:
    values, changed = dict[bytes, bytes](), threading.Condition()
    while True:
        client, _ = listener.accept()
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=_talk, args=(client, values, changed), daemon=True).start()


if __name__ == "__main__":
    threading.Thread(target=_accept, args=(socket.socket(fileno=int(sys.argv[1])),), daemon=True).start()
    sys.stdin.read()  # until the rank that started it ends
