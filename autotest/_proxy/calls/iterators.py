"""The body's side of iterators: those that it passes to the user's code, and those that it gets back."""

import copy
import itertools
from collections.abc import Iterator, MappingView
from typing import Any

from autotest._core.objects.iterators import Replay, read_ahead

# A copy of one of these can be read without moving the original.
_SAMPLES: tuple[Any, ...] = ([], (), range(0), {}, {}.values(), {}.items())
_COPYABLE = {type(iter(each)) for each in _SAMPLES}


def _twin(iterator: Any) -> Any:
    if type(iterator) is itertools.count and (start := repr(iterator)[6:-1]).lstrip("-").isdigit():
        return itertools.count(int(start))
    return copy.copy(iterator) if type(iterator) in _COPYABLE else None


class Iterators:
    """An iterator is read before the call, since a generator of the body may make steps of its own."""

    def __init__(self) -> None:
        self._left: dict[
            int, tuple[Any, list[Any]]
        ] = {}  # by id: an iterator, and items that no call has read

    def take(self, iterator: Any) -> Replay | list[Any]:
        if isinstance(iterator, MappingView):
            return list(iterator)  # type: ignore[call-overload]
        if (twin := _twin(iterator)) is not None:
            return read_ahead(twin, is_argument=True)
        replay = read_ahead(iterator, True, self._left.get(id(iterator), (None, []))[1])
        self._left[id(iterator)] = iterator, list(replay.items)
        return replay

    def advance(self, iterator: Any, count: int) -> None:
        """The reference has read this many of its items."""
        if id(iterator) in self._left:
            del self._left[id(iterator)][1][:count]
        else:
            next(itertools.islice(iterator, count, count), None)


class Items(list[Any]):
    """All the items of an iterator that the user's code returned. `next` works on it too."""

    _position = 0

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(super().__iter__(), self._position, None)

    def __next__(self) -> Any:
        if self._position >= len(self):
            raise StopIteration
        self._position += 1
        return self[self._position - 1]


class Unending:
    """An iterator that has more than the `items` which were compared. Each further item is a step."""

    def __init__(self, items: list[Any], rest: Any) -> None:
        self.items, self._all = items, itertools.chain(items, rest)

    def __iter__(self) -> "Unending":
        return self

    def __next__(self) -> Any:
        return next(self._all)
