"""Iterators as arguments and results. One does its work only when it is read, and can be read only once."""

import io
import operator
from collections.abc import Iterator, MappingView
from functools import lru_cache
from typing import Any

import torch

MOST_ITEMS = 1024
_MOST_PLAIN_ITEMS = 1 << 16  # numbers and strings, in an argument
_MOST_ELEMENTS = 1 << 26
_PLAIN = frozenset({int, float, bool, str})


class ReadTooFar(BaseException):
    """A call has read more of an endless argument than was kept. Code under test must not swallow it."""


class Replay:
    """An iterator's first items, which can be looked at and copied without using them up."""

    def __init__(
        self, items: list[Any], rest: Iterator[Any] | None = None, is_argument: bool = False
    ) -> None:
        self.items, self.rest, self.position = items, rest, 0  # `rest` is None if those were all
        self.is_argument = is_argument  # then both sides have `rest`, so neither may read it
        self.is_plain = is_argument and _PLAIN.issuperset(map(type, items))

    def __iter__(self) -> "Replay":
        return self

    def __next__(self) -> Any:
        if self.position < len(self.items):
            self.position += 1
            return self.items[self.position - 1]
        if self.rest is None:
            raise StopIteration
        if self.is_argument:
            raise ReadTooFar(f"read more than {len(self.items):,} items of an iterator among its arguments")
        return next(self.rest)

    def __getitem__(self, at: int) -> Any:
        return self.items[at]


def _is_read_ahead(kind: type) -> bool:
    if issubclass(kind, MappingView):
        return True
    if not issubclass(kind, Iterator) or issubclass(kind, (io.IOBase, Replay, list, torch.nn.Module)):
        return False
    # One of the user's own that has other uses too stays an object.
    names = {name for base in kind.__mro__ for name in vars(base) if not name.startswith("_")}
    is_ours = kind.__module__.startswith("autotest.")
    return not is_ours and (
        kind.__module__ == "builtins" or not any(callable(getattr(kind, n)) for n in names)
    )


_read_ahead = lru_cache(maxsize=1024)(_is_read_ahead)


def is_iterator(thing: Any) -> bool:
    """Whether it is an iterator, or a view of a mapping's keys, values or items."""
    return _read_ahead(type(thing))  # type: ignore[arg-type]


def read_ahead(source: Any, is_argument: bool = False, items: list[Any] | None = None) -> Replay:
    """Read all of a finite iterator, or the start of an endless one, after `items` that were read before."""
    iterator, items, elements = iter(source), list(items or ()), 0
    most = max(MOST_ITEMS, len(items) + operator.length_hint(iterator))
    is_plain = is_argument
    for item in iterator:
        items.append(item)
        is_plain = is_plain and type(item) in _PLAIN
        with torch._C.DisableTorchFunction():
            elements += torch.Tensor.numel(item) if isinstance(item, torch.Tensor) else 0
        if len(items) > max(most, _MOST_PLAIN_ITEMS * is_plain) or elements > _MOST_ELEMENTS:
            return Replay(items, iterator, is_argument)
    return Replay(items, None, is_argument)
