"""What all runs of one command share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from autotest._core.findings import Finding
from autotest._engine.known.entries import Entry

DEFAULT_STEPS, DEFAULT_TIMEOUT = 10, 600.0


@dataclass(frozen=True)
class Session:
    out: Path
    steps: int | None = None
    timeout: float | None = None  # None: a stall is told of, and ends nothing
    seed: int = 0
    known: Sequence[Entry] = ()
    say: Callable[[str], None] = print
    shows_output: bool = True
    imports: tuple[str, ...] = ()
    on_finding: Callable[[Finding], None] = lambda _: None  # as soon as it is seen
    code_list: str = ""  # see `Orders`
