"""A finding in a script, with its place in the order of cause and effect."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from autotest._core.findings import SCRIPT, Finding

_NAMED = 3


class Stage(IntEnum):
    DATA = 0
    WEIGHTS = 1
    OUTPUT = 2
    GRADIENT = 3
    OPTIMIZER = 4
    UPDATE = 5
    FAILURE = 6


@dataclass(order=True)
class Sighting:
    step: int
    stage: Stage
    finding: Finding = field(compare=False)
    call: int | None = field(default=None, compare=False)  # from 1, in a script without steps


def sighting(
    step: int,
    stage: Stage,
    kind: str,
    key: str | None,
    ranks: Iterable[int],
    *lines: str,
    factor: float | None = None,
) -> Sighting:
    """`key` is that of a weight's piece, or the name of a module."""
    op = (key or SCRIPT).partition("#")[0]
    message = "\n".join(filter(None, lines))
    return Sighting(
        step, stage, Finding(kind, op, sorted(set(ranks)), message, optimizer_step=step, factor=factor)
    )


def named(key: str) -> str:
    name, _, twin = key.partition("#")
    return f"{name} of model {int(twin) + 1}" if twin else name


def some(keys: Sequence[str]) -> str:
    """The first few, and how many more."""
    names = [named(key) for key in keys[:_NAMED]]
    if len(keys) > _NAMED:
        return f"{', '.join(names)} and {len(keys) - _NAMED} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def also(keys: Sequence[str]) -> str:
    """For the keys after the first."""
    return f"the same holds for {some(keys[1:])}" if len(keys) > 1 else ""
