"""Replay tokens: one case, and any that must run before it, as a word for the command line."""

import base64
import json
import zlib
from dataclasses import astuple, dataclass

from autotest import __version__

_LONGEST = 1 << 22


@dataclass(frozen=True)
class Token:
    """All that it takes to run a finding's case again, in this version of autotest."""

    test: str  # the file's base name, and the test's name with its parameters
    invocation: int  # 0 for the test itself; then the helpers that it calls, in order
    seed: int
    world_size: int
    target: str
    cases: list[tuple[int, dict[str, int]]]  # the attempt and the choices of each
    graph: str | None = None  # the run's backend, if the case is compiled
    mesh: tuple[int, ...] | None = None  # that the run pinned

    def encode(self) -> str:
        packed = zlib.compress(json.dumps(astuple(self), separators=(",", ":")).encode(), 9)
        return f"{__version__}:{base64.urlsafe_b64encode(packed).decode().rstrip('=')}"

    @classmethod
    def decode(cls, text: str) -> "Token":
        version, colon, body = text.strip().rpartition(":")
        if colon and version != __version__:
            raise ValueError(
                f"the token is from version {version} of autotest, and this is {__version__}; use that "
                "version, or the finding's script"
            )
        try:
            unpacker = zlib.decompressobj()
            test, invocation, seed, size, target, cases, graph, *pinned = json.loads(
                unpacker.decompress(base64.urlsafe_b64decode(body + "=="), _LONGEST)
            )
            invocation, seed, size = map(int, (invocation, seed, size))
            mesh = tuple(map(int, pinned[0])) if pinned and pinned[0] else None
            cases = [
                (int(attempt), {name: abs(int(value)) for name, value in made.items()})
                for attempt, made in cases
            ]
            if colon and unpacker.eof and cases and size > 0:
                return cls(str(test), invocation, seed, size, str(target), cases, graph and str(graph), mesh)
        except (ValueError, TypeError, AttributeError, zlib.error):
            pass
        raise ValueError(f"{text[:60]!r} is not a whole replay token; copy it from the failure message")
