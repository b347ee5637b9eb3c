"""Events as lines of JSON. A `Piece` is written out once, and by its number after that."""

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

from autotest._recording.script.events import Event, Piece

T = TypeVar("T")
_EVENTS: dict[str, Any] = {kind.__name__: kind for kind in Event.__subclasses__()}
Decode = Callable[[Any, list[Piece]], Any]


def _fields(record: Any) -> dict[str, Any]:
    defaults = _defaults(record.__class__)
    return {name: value for name, value in vars(record).items() if defaults.get(name, ...) != value}


@functools.cache
def _defaults(kind: Any) -> dict[str, Any]:
    return {
        field.name: field.default_factory() if callable(field.default_factory) else field.default
        for field in dataclasses.fields(kind)
    }


def encode(record: Any) -> str:
    return json.dumps(record, default=_fields)


def decode(kind: type[T], line: str | bytes) -> T:
    return _decoder(typing.cast(Any, kind))(json.loads(line), [])


class EventEncoder:
    def __init__(self) -> None:
        self._numbers: dict[Piece, int] = {}

    def __call__(self, event: Event) -> str:
        return json.dumps([type(event).__name__, event], default=self._plain, separators=(",", ":"))

    def _plain(self, record: Any) -> Any:
        if isinstance(record, Piece):
            if record in self._numbers:
                return self._numbers[record]
            self._numbers[record] = len(self._numbers)
        return _fields(record)


class EventDecoder:
    def __init__(self) -> None:
        self._pieces: list[Piece] = []

    def __call__(self, line: bytes) -> Event:
        """Raises `ValueError` for a line that is no event."""
        try:
            name, fields = json.loads(line)
            return _decoder(_EVENTS[name])(fields, self._pieces)
        except (KeyError, TypeError, IndexError, AttributeError) as error:
            raise ValueError(repr(error)) from error


def _as_it_is(value: Any, _: list[Piece]) -> Any:
    return value


@functools.cache
def _decoder(kind: Any) -> Decode:
    origin, parameters = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        return _record_decoder(kind)
    if origin is None:
        return _as_it_is
    inner = _decoder(parameters[-1] if origin is dict else parameters[0])
    if origin is types.UnionType:
        return (
            inner
            if inner is _as_it_is
            else lambda value, known: value if value is None else inner(value, known)
        )
    if inner is _as_it_is:
        return lambda value, _: origin(value)
    if origin is dict:
        return lambda value, known: {key: inner(item, known) for key, item in value.items()}
    return lambda value, known: origin([inner(item, known) for item in value])


def _record_decoder(kind: Any) -> Decode:
    decoders = {name: _decoder(hint) for name, hint in typing.get_type_hints(kind).items()}

    def record(value: Any, known: list[Piece]) -> Any:
        if kind is Piece and isinstance(value, int):
            return known[value]
        made = kind(**{name: decoders[name](item, known) for name, item in value.items()})
        if kind is Piece:
            known.append(made)
        return made

    return record
