"""The plans by name, with what each should give."""

from collections.abc import Callable
from dataclasses import dataclass

RIGHT, FAULTS, MISTAKES = {}, {}, {}


@dataclass
class Plan:
    run: Callable
    ranks: int
    kind: str = ""
    op: str = ""
    words: str = ""


def _into(table, ranks, **expected):
    def register(function):
        table[function.__name__] = Plan(function, ranks, **expected)
        return function

    return register


def right(ranks=2, words=""):
    """`words` must be in the layout or the note of some row."""
    return _into(RIGHT, ranks, words=words)


def fault(kind, op, words="", ranks=2):
    return _into(FAULTS, ranks, kind=kind, op=op, words=words)


def mistake(words):
    return _into(MISTAKES, 2, words=words)
