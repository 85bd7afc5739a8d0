"""Turning JSON into typed records, checking each field against its annotation."""

import functools
import itertools
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

from launcher.common import debuglog

T = TypeVar("T")

_LONGEST_PLAIN_ARRAY = 8


class Malformed(ValueError):
    pass


def read(kind: type[T], data: object) -> T:
    """Fields that `kind` lacks are passed over, and those that `data` lacks get their defaults."""
    try:
        record: T = _reader(typing.cast(Any, kind))(data)
    except (TypeError, AttributeError) as error:
        raise Malformed(f"not a {kind.__name__}: {error}") from None
    return record


def read_or_none(kind: type[T], data: object) -> T | None:
    try:
        return read(kind, data)
    except Malformed:
        debuglog.passed_over()
        return None


@functools.cache
def _reader(hint: Any) -> Callable[[Any], Any]:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):  # always `X | None`
        present = _reader(parts[0])
        return lambda value: None if value is None else present(value)
    if origin is typing.Literal:
        return lambda value: value if value in parts else _refuse(value)
    if origin is dict:
        key, item = map(_reader, parts)
        return lambda value: {key(name): item(each) for name, each in value.items()}
    if origin is tuple:  # always `tuple[X, ...]`
        return _sequence_reader(parts[0])
    if hasattr(hint, "_fields"):
        return _record_reader(hint)
    allowed = (int, float) if hint is float else hint
    return lambda value: value if isinstance(value, allowed) else _refuse(value)


def _plain_types(hint: Any) -> frozenset[type]:
    """The types that need no reader. Thousands of ranks report every second, so a call for each value is too slow."""
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        return _plain_types(typing.get_args(hint)[0]) | {type(None)}
    return frozenset((int, float) if hint is float else [hint] if hint in (int, str, bool) else ())


def _sequence_reader(hint: Any) -> Callable[[Any], Any]:
    item, plain = _reader(hint), _plain_types(hint)

    def read_sequence(value: Any) -> Any:
        if not isinstance(value, (list, tuple)):
            _refuse(value)
        return tuple(value if plain.issuperset(map(type, value)) else map(item, value))

    return read_sequence


def _record_reader(kind: Any) -> Callable[[Any], Any]:
    """A record is an object, or an array of its fields in order."""
    hints = typing.get_type_hints(kind)
    readers = {name: _reader(hint) for name, hint in hints.items()}
    plain = {name: _plain_types(hint) for name, hint in hints.items()}
    plain_arrays = set(itertools.product(*plain.values())) if len(plain) <= _LONGEST_PLAIN_ARRAY else set()

    def read_record(value: Any) -> Any:
        if isinstance(value, dict):
            return kind(
                **{
                    name: each if type(each) in plain[name] else readers[name](each)
                    for name, each in value.items()
                    if name in plain
                }
            )
        if type(value) is list and tuple(map(type, value)) in plain_arrays:
            return tuple.__new__(kind, value)
        return kind(*(reader(each) for reader, each in zip(readers.values(), value, strict=False)))

    return read_record


def _refuse(value: object) -> typing.NoReturn:
    raise TypeError(f"unexpected {value!r:.60}")
